// Has C++'s names, inlined calls and code that never runs. The tests find lines by their comments.
#include <cstdlib>

namespace geometry {

volatile long sink;

struct Shape {
	virtual long area() const = 0;
	virtual ~Shape() = default;
};

template <typename T> [[gnu::always_inline]] inline void note(T value)
{
	sink = value; // note
}

struct Square : Shape {
	[[gnu::noipa]] long area() const override { return sink * sink; } // area
};

template <int Step> [[gnu::noipa]] void measure(const Shape &shape, int count)
{
	for (int i = 0; i < count; i += Step) {
		note(shape.area()); // first call
		note(long{i});
	}
}

[[gnu::noipa]] void unused()
{
	sink = 1; // unused
}

} // namespace geometry

int main(int count, char **arguments)
{
	if (count < 2)
		geometry::unused();
	geometry::measure<1>(geometry::Square(), std::atoi(arguments[1]));
	geometry::measure<2>(geometry::Square(), std::atoi(arguments[1]));
}
