/* Calls to the next instruction. Decoders push the indirect ones only. */
#include "program.h"

void call_and_pop(void), call_and_return(void), call_indirectly_and_pop(void);

__asm__(".pushsection .text\n"
	"call_and_pop:\n"
	"	call 1f\n"
	"1:	pop %rax\n"
	"	ret\n"
	/* The RET runs twice: to itself, then to the caller. */
	"call_and_return:\n"
	"	call 1f\n"
	"1:	nop\n"
	"	ret\n"
	"call_indirectly_and_pop:\n"
	"	lea 1f(%rip), %rax\n"
	"	call *%rax\n"
	"1:	pop %rax\n"
	"	ret\n"
	".popsection");

static CALLED unsigned call_one(unsigned choice)
{
	if (choice == 0)
		call_and_pop();
	else if (choice == 1)
		call_and_return();
	else
		call_indirectly_and_pop();
	return 1;
}

static bool run(void)
{
	unsigned returns = 0;

	for (unsigned round = 0; round < 1000; round++)
		returns += call_one(next_random() % 3);
	return returns == 1000;
}
