/* Gives libipt a raw trace. */
#include <intel-pt.h>

#include "map_file.h"

static struct pt_config load_trace(const char *path)
{
	struct pt_config config;
	size_t size;

	pt_config_init(&config);
	config.begin = map_file(path, &size);
	config.end = config.begin + size;
	return config;
}
