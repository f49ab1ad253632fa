// edit VERB ARGUMENTS... changes or lists the model test's files. Unlike mv, it never falls back on a copy.
#include "guest.h"
#include <ftw.h>

static int list(const char *path, const struct stat *status, int type, struct FTW *walk)
{
	int mode = status->st_mode & 07777;
	if (S_ISDIR(status->st_mode))
		printf("%s directory %o\n", path, mode);
	else if (S_ISLNK(status->st_mode))
		printf("%s link to %s\n", path, link_target(path));
	else
		printf("%s file %o, %ld names: %s\n", path, mode, (long)status->st_nlink, read_file(path));
	return 0;
}

static int delete(const char *path, const struct stat *status, int type, struct FTW *walk)
{
	return remove(path);
}

int main(int argc, char **argv)
{
	if (argc < 3)
		return 2;
	const char *verb = argv[1], *path = argv[2], *operand = argc > 3 ? argv[3] : "";
	umask(022);
	if (strcmp(verb, "list") == 0)
		MUST(nftw(path, list, 64, FTW_PHYS));
	else if (strcmp(verb, "delete") == 0)
		MUST(nftw(path, delete, 64, FTW_PHYS | FTW_DEPTH));
	else if (strcmp(verb, "write") == 0)
		write_file(path, operand);
	else if (strcmp(verb, "append") == 0)
		write_text(MUST(open(path, O_WRONLY | O_APPEND)), operand);
	else if (strcmp(verb, "mkdir") == 0)
		MUST(mkdir(path, 0777));
	else if (strcmp(verb, "rename") == 0)
		MUST(rename(path, operand));
	else if (strcmp(verb, "chmod") == 0)
		MUST(chmod(path, strtol(operand, NULL, 8)));
	else if (strcmp(verb, "link") == 0)
		MUST(link(path, operand));
	else if (strcmp(verb, "symlink") == 0)
		MUST(symlink(operand, path));
	else
		report("unknown verb %s", verb);
	fputs(reported, stderr);
	return *reported != 0;
}
