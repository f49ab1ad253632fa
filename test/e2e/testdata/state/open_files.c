#include "guest.h"

enum { READER = 20, TWIN, SEPARATE, APPENDER, WRITER, PATH, DIRECTORY, NOTHING, RANDOM, SHM, VACANT, HIGH = 1000 };

static void open_as(int fd, const char *path, int flags)
{
	int opened = MUST(open(path, flags, 0644));
	MUST(dup3(opened, fd, flags & O_CLOEXEC));
	close(opened);
}

void set_up(void)
{
	write_file("letters", "abcdefghijklmnopqrstuvwxyz");
	MUST(mkdir("folder", 0755));
	open_as(READER, "letters", O_RDONLY | O_NONBLOCK);
	MUST(dup3(READER, TWIN, O_CLOEXEC));
	open_as(SEPARATE, "letters", O_RDONLY | O_CLOEXEC);
	open_as(HIGH, "letters", O_RDONLY);
	open_as(APPENDER, "log", O_WRONLY | O_CREAT | O_APPEND);
	open_as(WRITER, "log", O_RDWR);
	open_as(PATH, "letters", O_PATH);
	open_as(DIRECTORY, "folder", O_RDONLY | O_DIRECTORY);
	open_as(NOTHING, "/dev/null", O_RDWR);
	open_as(RANDOM, "/dev/urandom", O_RDONLY);
	open_as(SHM, "/dev/shm/segment", O_RDWR | O_CREAT | O_EXCL);
	lseek(READER, 20, SEEK_SET);
	lseek(SEPARATE, 20, SEEK_SET);
	lseek(HIGH, 1L << 33, SEEK_SET);
	write_text(APPENDER, "one two ");
	write_text(SHM, "shared");
}

void observe(void)
{
	int open_count = 0;
	for (int fd = 0; fd <= HIGH + 10; fd++) {
		open_count += fcntl(fd, F_GETFD) != -1;
		if (fd != HIGH && (fd < READER || fd > VACANT))
			continue;
		same_text(text("descriptor %d", fd), text("%s, flags %o and %d, offset %ld", link_target(text("/proc/self/fd/%d", fd)),
							  fcntl(fd, F_GETFL), fcntl(fd, F_GETFD), lseek(fd, 0, SEEK_CUR)));
	}
	SAME(open_count);
	int kept[] = {READER, WRITER, SHM};
	for (int i = 0; i < COUNT(kept); i++) {
		struct stat status = {0};
		fstat(kept[i], &status);
		same(text("the inode of descriptor %d", kept[i]), status.st_ino);
	}
}

void exercise(void)
{
	lseek(READER, 3, SEEK_CUR);
	EXPECT_TEXT(read_queued(TWIN), "xyz");
	EXPECT_TEXT(read_queued(SEPARATE), "uvwxyz");
	EXPECT_TEXT(read_queued(PATH), "EBADF");
	write_text(WRITER, "ONE");
	lseek(APPENDER, 0, SEEK_SET);
	write_text(APPENDER, "three");
	EXPECT_TEXT(read_file("log"), "ONE two three");
	write_text(SHM, " memory");
	EXPECT_TEXT(read_file("/dev/shm/segment"), "shared memory");
	MUST(mkdirat(DIRECTORY, "inner", 0755));
	MUST(access("folder/inner", F_OK));
	EXPECT_TEXT(read_queued(NOTHING), "<end>");
	char noise[64];
	EXPECT(read(RANDOM, noise, sizeof noise), sizeof noise);
}

void wreck(void)
{
	lseek(READER, 1, SEEK_SET);
	MUST(fcntl(READER, F_SETFL, 0));
	MUST(fcntl(SEPARATE, F_SETFD, 0));
	write_text(APPENDER, "wrecked ");
	MUST(fcntl(APPENDER, F_SETFL, 0));
	write_text(SHM, " wrecked");
	// Same file and flags, but no longer one description with READER.
	open_as(TWIN, "letters", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	open_as(NOTHING, "log", O_RDONLY);
	open_as(VACANT, "new", O_WRONLY | O_CREAT);
	close(HIGH);
	close(PATH);
	close(RANDOM);
	MUST(rename("log", "log.1"));
	MUST(rename("folder", "moved"));
}
