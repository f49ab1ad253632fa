#include "guest.h"

static const char *chosen_variant = "";

bool variant(const char *name)
{
	return strcmp(chosen_variant, name) == 0;
}

__attribute__((weak)) void observe(void) {}
__attribute__((weak)) void exercise(void) {}

int main(int argc, char **argv)
{
	if (argc > 1)
		chosen_variant = argv[1];
	open_mailbox();
	set_up();
	for (recording = true;; answer(), recording = false) {
		if (!recording && strcmp(next_request(), "wreck") == 0) {
			wreck();
			continue;
		}
		observe_ids();
		observe();
		if (!recording)
			exercise();
	}
}
