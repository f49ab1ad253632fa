#include "guest.h"

#define BULK (200 * 1024)

static int plain[2], empty[2], large[2], no_writer[2], no_reader[2], from_child[2];
static char bulk[BULK];
static struct helper child = {"child"};

static void greet(void)
{
	close(from_child[0]);
	write_text(from_child[1], "hello");
}

void set_up(void)
{
	signal(SIGPIPE, SIG_IGN);
	MUST(pipe(from_child));
	start_process(&child);
	call(&child, greet);
	close(from_child[1]);

	MUST(pipe(plain));
	MUST(pipe2(empty, O_CLOEXEC));
	MUST(pipe2(large, O_NONBLOCK));
	MUST(pipe(no_writer));
	MUST(pipe(no_reader));
	write_text(plain[1], "queued");
	MUST(fcntl(large[1], F_SETPIPE_SZ, 256 * 1024));
	fill(bulk, BULK, 1);
	EXPECT(write(large[1], bulk, BULK), BULK);
	write_text(no_writer[1], "last words");
	close(no_writer[1]);
	close(no_reader[0]);
}

void observe(void)
{
	int ends[] = {plain[0], plain[1], empty[0], empty[1], large[0], large[1], no_writer[0], no_reader[1], from_child[0]};
	for (int i = 0; i < COUNT(ends); i++)
		same_text(text("end %d", i), text("%d queued of %d, flags %o and %d", queued(ends[i]), fcntl(ends[i], F_GETPIPE_SZ),
						  fcntl(ends[i], F_GETFL), fcntl(ends[i], F_GETFD)));
}

static void part(void)
{
	write_text(from_child[1], ", goodbye");
	close(from_child[1]);
}

void exercise(void)
{
	write_text(plain[1], " and more");
	EXPECT_TEXT(read_queued(plain[0]), "queued and more");
	EXPECT_TEXT(read_queued(empty[0]), "<nothing>");
	static char received[BULK];
	EXPECT(read(large[0], received, BULK), BULK);
	EXPECT(checksum(received, BULK), checksum(bulk, BULK));
	EXPECT_TEXT(read_queued(no_writer[0]), "last words");
	EXPECT_TEXT(read_queued(no_writer[0]), "<end>");
	EXPECT(ERRNO(write(no_reader[1], "x", 1)), EPIPE);

	// The end of input comes only if nobody else, such as the daemon, holds the pipe open.
	call(&child, part);
	EXPECT_TEXT(read_queued(from_child[0]), "hello, goodbye");
	EXPECT_TEXT(read_queued(from_child[0]), "<end>");
}

void wreck(void)
{
	if (variant("closed")) {
		close(plain[0]);
		close(empty[1]);
		close(no_writer[0]);
		call(&child, part);
		return;
	}
	// As many bytes as before, but others.
	read_queued(plain[0]);
	write_text(plain[1], "QUEUED");
	write_text(empty[1], "unwanted");
	MUST(fcntl(empty[1], F_SETPIPE_SZ, PAGE));
	read_queued(large[0]);
	read_queued(no_writer[0]);
	read_queued(from_child[0]);
}
