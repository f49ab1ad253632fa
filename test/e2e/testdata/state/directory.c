// A directory midway through being listed.
#include "guest.h"
#include <dirent.h>

#define ENTRIES 200

static int directory, times_seen[ENTRIES];

// The buffer is small so that the position is the kernel's, and not the C library's.
static bool list_some(void)
{
	char buffer[512] __attribute__((aligned(8)));
	long size = MUST(getdents64(directory, buffer, sizeof buffer));
	for (long offset = 0; offset < size;) {
		struct dirent64 *entry = (struct dirent64 *)(buffer + offset);
		if (*entry->d_name != '.')
			times_seen[atoi(entry->d_name)]++;
		offset += entry->d_reclen;
	}
	return size > 0;
}

void set_up(void)
{
	MUST(mkdir("entries", 0755));
	for (int i = 0; i < ENTRIES; i++)
		write_file(text("entries/%d", i), "");
	directory = MUST(open("entries", O_RDONLY | O_DIRECTORY));
	for (int i = 0; i < 3; i++)
		list_some();
}

void exercise(void)
{
	while (list_some())
		;
	int missed = 0, repeated = 0;
	for (int i = 0; i < ENTRIES; i++) {
		missed += times_seen[i] == 0;
		repeated += times_seen[i] > 1;
	}
	EXPECT(missed, 0);
	EXPECT(repeated, 0);
}

void wreck(void)
{
	MUST(lseek(directory, 0, SEEK_SET));
	list_some();
}
