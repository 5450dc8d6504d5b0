/* Floating point: scalar (`bodies`), or vectorized for AVX2 by the compiler (`matrix`). */
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { BODIES = 64, STEPS = 6000, SIDE = 384, PRODUCTS = 30 };

static double bodies(void)
{
	static double place[BODIES][3], speed[BODIES][3];

	for (int i = 0; i < BODIES * 3; i++)
		place[i / 3][i % 3] = i * i % 101;
	for (int step = 0; step < STEPS; step++) {
		for (int i = 0; i < BODIES; i++) {
			for (int j = 0; j < i; j++) {
				double way[3], square = 1;

				for (int k = 0; k < 3; k++) {
					way[k] = place[i][k] - place[j][k];
					square += way[k] * way[k];
				}
				double pull = 0.01 / (square * sqrt(square));

				for (int k = 0; k < 3; k++) {
					speed[i][k] -= way[k] * pull;
					speed[j][k] += way[k] * pull;
				}
			}
		}
		for (int i = 0; i < BODIES * 3; i++)
			place[i / 3][i % 3] += speed[i / 3][i % 3];
	}
	return place[0][0];
}

__attribute__((target("avx2,fma"), optimize("O3"))) static double matrix(void)
{
	static float left[SIDE][SIDE], right[SIDE][SIDE], product[SIDE][SIDE];

	for (int i = 0; i < SIDE * SIDE; i++) {
		left[i / SIDE][i % SIDE] = i % 7;
		right[i / SIDE][i % SIDE] = i % 5;
	}
	for (int round = 0; round < PRODUCTS; round++)
		for (int i = 0; i < SIDE; i++)
			for (int k = 0; k < SIDE; k++)
				for (int j = 0; j < SIDE; j++)
					product[i][j] += left[i][k] * right[k][j];
	return product[SIDE / 2][SIDE / 3];
}

int main(int argc, char **argv)
{
	printf("%a\n", argc > 1 && !strcmp(argv[1], "matrix") ? matrix() : bodies());
}
