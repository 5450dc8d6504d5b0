// Works on files in the current directory and prints each outcome, for host and guest to agree on.

#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <unistd.h>

#define SHOW(call) show(#call, (call))

static void show(const char *call, long result)
{
	printf("%s = %ld\n", call, result < 0 ? -errno : result);
}

static void describe(int directory, const char *name)
{
	struct stat it;
	if (fstatat(directory, name, &it, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) < 0)
		show(name, -1);
	else
		printf("%s: mode %o, %ld bytes, %lu links\n", name, it.st_mode, it.st_size, it.st_nlink);
}

static void put(const char *name, int flags, const char *text)
{
	int file = open(name, O_WRONLY | O_CREAT | flags, 0666);
	show(name, file < 0 ? -1 : write(file, text, strlen(text)));
	if (file >= 0)
		close(file);
}

static void contents(const char *name)
{
	char text[64] = "";
	int file = open(name, O_RDONLY);
	show(name, file < 0 ? -1 : read(file, text, sizeof text - 1));
	puts(text);
	if (file >= 0)
		close(file);
}

static void names(void)
{
	put("a", 0, "the first text");
	put("a", O_EXCL, "refused");
	put("a", O_TRUNC, "one");
	put("a", O_APPEND, " two");
	put("odd \n\xff\\ name", 0, "odd");
	SHOW(mkdir("d", 0777));
	SHOW(link("a", "d/hard"));
	describe(AT_FDCWD, "a");
	SHOW(symlink("../a", "d/soft"));
	SHOW(rmdir("d"));
	SHOW(rename("d", "e"));
	SHOW(unlink("e/hard"));
	contents("e/soft");
	put("b", 0, "other");
	SHOW(renameat2(AT_FDCWD, "a", AT_FDCWD, "b", RENAME_NOREPLACE));
	SHOW(renameat2(AT_FDCWD, "a", AT_FDCWD, "b", RENAME_EXCHANGE));
	contents("a");
	SHOW(rename("b", "a"));
	contents("a");
	contents("b");
}

static void attributes(void)
{
	struct timespec times[2] = { { .tv_nsec = UTIME_OMIT }, { 1234567890, 123456789 } };
	struct stat it = { 0 };
	SHOW(chmod("a", 0640));
	SHOW(truncate("a", 5));
	SHOW(chown("a", getuid(), getgid()));
	SHOW(utimensat(AT_FDCWD, "e/soft", times, AT_SYMLINK_NOFOLLOW));
	SHOW(lstat("e/soft", &it));
	printf("%ld.%ld, ours %d\n", it.st_mtim.tv_sec, it.st_mtim.tv_nsec, it.st_uid == getuid());
	describe(AT_FDCWD, "a");
}

static void nameless(int file)
{
	char text[8] = "";
	SHOW(unlink("nameless"));
	SHOW(pwrite(file, "still here", 10, 0));
	SHOW(ftruncate(file, 5));
	SHOW(fchmod(file, 0600));
	SHOW(fsync(file));
	SHOW(pread(file, text, 7, 0));
	puts(text);
	describe(file, "");
}

static void unnamed(void)
{
	char path[32];
	int file = open(".", O_TMPFILE | O_RDWR, 0640);
	show("O_TMPFILE", file < 0 ? -1 : write(file, "named later", 11));
	if (file < 0)
		return;
	describe(file, "");
	snprintf(path, sizeof path, "/proc/self/fd/%d", file);
	contents(path);
	SHOW(linkat(AT_FDCWD, path, AT_FDCWD, "named", AT_SYMLINK_FOLLOW));
	SHOW(close(file));
	contents("named");
}

static void extended(int file)
{
	char text[32] = "";
	SHOW(fgetxattr(file, "user.a", text, sizeof text));
	SHOW(fsetxattr(file, "user.a", "value", 5, XATTR_REPLACE));
	SHOW(fsetxattr(file, "user.a", "value", 5, XATTR_CREATE));
	SHOW(fsetxattr(file, "user.a", "other", 5, XATTR_CREATE));
	SHOW(fgetxattr(file, "user.a", NULL, 0));
	SHOW(fgetxattr(file, "user.a", text, 4));
	SHOW(fgetxattr(file, "user.a", text, sizeof text));
	puts(text);
	SHOW(fremovexattr(file, "user.a"));
	SHOW(fremovexattr(file, "user.a"));
	SHOW(setxattr(".", "user.empty", "", 0, 0));
	SHOW(getxattr(".", "user.empty", text, sizeof text));
}

static void sparse(int file)
{
	SHOW(pwrite(file, "far", 3, 5L << 30));
	// A file system may call holes data, but never the reverse.
	SHOW(lseek(file, 5L << 30, SEEK_DATA));
	SHOW(lseek(file, 5L << 30, SEEK_HOLE));
	SHOW(ftruncate(file, 0));
	SHOW(fallocate(file, 0, 0, 100000));
	SHOW(flock(file, LOCK_EX));
	describe(file, "");
}

static void mapped(int file)
{
	enum { SIZE = 3 << 20 };
	SHOW(ftruncate(file, SIZE));
	char *bytes = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	if (bytes == MAP_FAILED) {
		show("mmap", -1);
		return;
	}
	SHOW(pwrite(file, "written", 7, 0));
	puts(bytes);
	for (int at = 0; at < SIZE; at++)
		bytes[at] = (char)('a' + at % 23);
	SHOW(msync(bytes, SIZE / 2, MS_SYNC));
	SHOW(munmap(bytes, SIZE));
	contents("mapped");
}

static void fifo(int file)
{
	char text[8] = "";
	SHOW(write(file, "piped", 5));
	SHOW(read(file, text, 7));
	describe(file, "");
	SHOW(unlink("fifo"));
}

static void with_file(const char *name, mode_t mode, void (*use)(int))
{
	int file = open(name, O_RDWR | O_CREAT, mode);
	if (file < 0) {
		show(name, -1);
		return;
	}
	use(file);
	SHOW(close(file));
}

static void bound(void)
{
	struct sockaddr_un address = { AF_UNIX, "socket" };
	int listener = socket(AF_UNIX, SOCK_STREAM, 0);
	if (listener < 0)
		return;
	SHOW(bind(listener, (struct sockaddr *)&address, sizeof address));
	SHOW(listen(listener, 1));
	int client = socket(AF_UNIX, SOCK_STREAM, 0);
	if (client >= 0) {
		SHOW(connect(client, (struct sockaddr *)&address, sizeof address));
		close(client);
	}
	close(listener);
	describe(AT_FDCWD, "socket");
	SHOW(unlink("socket"));
}

// Removes entries while it lists them, as `rm -r` does.
static void crowd(void)
{
	long removed = 0;
	SHOW(mkdir("crowd", 0700));
	for (int index = 0; index < 1500; index++) {
		char name[32];
		snprintf(name, sizeof name, "crowd/%d", index);
		mknod(name, S_IFREG | 0600, 0);
	}
	DIR *directory = opendir("crowd");
	if (!directory)
		return;
	for (struct dirent *entry; (entry = readdir(directory));)
		removed += entry->d_type == DT_REG && unlinkat(dirfd(directory), entry->d_name, 0) == 0;
	closedir(directory);
	SHOW(removed);
	SHOW(rmdir("crowd"));
}

int main(void)
{
	umask(002);
	names();
	attributes();
	with_file("nameless", 0, nameless);
	unnamed();
	with_file("extended", 0644, extended);
	with_file("sparse", 0644, sparse);
	with_file("mapped", 0644, mapped);
	SHOW(mkfifo("fifo", 0600));
	with_file("fifo", 0, fifo);
	bound();
	crowd();
	return 0;
}
