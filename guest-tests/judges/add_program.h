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
		    pt_image_add_file(image, path, segment->p_offset, segment->p_filesz, NULL,     \
				      segment->p_vaddr) < 0)                                       \
			errx(1, "cannot load %s", path);

static void add_program(struct pt_image *image, const char *path)
{
	size_t size;
	const uint8_t *bytes = map_file(path, &size);

	if (bytes[EI_CLASS] == ELFCLASS32) {
		ADD_SEGMENTS(Elf32_Ehdr, Elf32_Phdr)
	} else {
		ADD_SEGMENTS(Elf64_Ehdr, Elf64_Phdr)
	}
}
