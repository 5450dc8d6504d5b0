/* An init that does what its arguments say, in order, and then powers off. */

#include <linux/reboot.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/klog.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

enum { SYSLOG_READ_ALL = 3 };

static void shut_down(int how)
{
	fflush(stdout);
	tcdrain(STDOUT_FILENO);
	reboot(how);
}

static void show_log(void)
{
	static char text[1 << 18];
	int size = klogctl(SYSLOG_READ_ALL, text, sizeof(text));

	if (size > 0)
		fwrite(text, 1, size, stdout);
}

static void show_machine(void)
{
	struct sysinfo info;

	sleep(1);
	if (sysinfo(&info) == 0)
		printf("%ld %lu\n", time(NULL), info.totalram * info.mem_unit >> 20);
}

/* Prints the first line of a file that holds `word`. */
static void show_line(const char *path, const char *word)
{
	char line[4096];
	FILE *file = fopen(path, "r");

	if (!file)
		return;
	while (fgets(line, sizeof(line), file))
		if (strstr(line, word)) {
			fputs(line, stdout);
			break;
		}
	fclose(file);
}

static void show_addresses(void)
{
	mkdir("/proc", 0755);
	mount("proc", "/proc", "proc", 0, NULL);
	show_line("/proc/kallsyms", " _stext");
	show_line("/proc/iomem", "Kernel code");
	show_line("/proc/vmallocinfo", "0x");
	show_line("/proc/cmdline", "");
}

static void count_input(void)
{
	char line[256];
	size_t total = 0;

	while (fgets(line, sizeof(line), stdin) && strcmp(line, "end\n") != 0)
		total += strlen(line);
	printf("read %zu bytes\n", total);
}

int main(int argc, char **argv)
{
	for (int i = 1; i < argc; i++) {
		if (strcmp(argv[i], "log") == 0)
			show_log();
		else if (strcmp(argv[i], "machine") == 0)
			show_machine();
		else if (strcmp(argv[i], "addresses") == 0)
			show_addresses();
		else if (strcmp(argv[i], "count") == 0)
			count_input();
		else if (strcmp(argv[i], "reboot") == 0)
			shut_down(LINUX_REBOOT_CMD_RESTART);
		else if (strcmp(argv[i], "exit") == 0)
			return 7;
		else if (strcmp(argv[i], "pause") == 0)
			pause();
		else
			puts(argv[i]);
	}
	shut_down(LINUX_REBOOT_CMD_POWER_OFF);
}
