/* Gives libipt the code of a static program, or of a kcore. */
#include <elf.h>
#include <err.h>
#include <intel-pt.h>

#include "map_file.h"

#define ADD_SEGMENTS(Header, Segment)                                                              \
	const Header *header = (const void *)bytes;                                                \
	const Segment *segment = (const void *)(bytes + header->e_phoff);                          \
	for (unsigned left = header->e_phnum; left > 0; left--, segment++)                         \
		if (segment->p_type == PT_LOAD && segment->p_flags & PF_X &&                       \
		    pt_image_add_cached(image, cache,                                              \
					pt_iscache_add_file(cache, path, segment->p_offset,        \
							    segment->p_filesz, segment->p_vaddr),  \
					NULL) < 0)                                                 \
			errx(1, "cannot load %s", path);

static void add_program(struct pt_image *image, const char *path)
{
	struct pt_image_section_cache *cache = pt_iscache_alloc(NULL);
	size_t size;
	const uint8_t *bytes = map_file(path, &size);

	/* With no room there, libipt forgets a segment's blocks whenever it leaves it. */
	pt_iscache_set_limit(cache, UINT64_MAX);
	if (bytes[EI_CLASS] == ELFCLASS32) {
		ADD_SEGMENTS(Elf32_Ehdr, Elf32_Phdr)
	} else {
		ADD_SEGMENTS(Elf64_Ehdr, Elf64_Phdr)
	}
}
