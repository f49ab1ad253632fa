// Flags of mappings that show only in what a child inherits.
#include "guest.h"

static char *withheld, *wiped, *plain;

static char *filled_page(int slot)
{
	char *page = map_slot(slot, PAGE, READ_WRITE, MAP_PRIVATE, -1);
	fill(page, PAGE, slot);
	return page;
}

void set_up(void)
{
	MUST(madvise(withheld = filled_page(0), PAGE, MADV_DONTFORK));
	MUST(madvise(wiped = filled_page(1), PAGE, MADV_WIPEONFORK));
	plain = filled_page(2);
}

void observe(void)
{
	SAME(checksum(withheld, PAGE));
	SAME(checksum(wiped, PAGE));
}

static void check_inheritance(void)
{
	EXPECT_TEXT(protection_at(withheld), "unmapped");
	EXPECT(count_nonzero(wiped, PAGE), 0);
	EXPECT(count_nonzero(plain, PAGE), PAGE);
}

void exercise(void)
{
	struct helper child = {"child"};
	start_process(&child);
	call(&child, check_inheritance);
}

void wreck(void)
{
	MUST(madvise(withheld, PAGE, MADV_DOFORK));
	MUST(madvise(wiped, PAGE, MADV_KEEPONFORK));
	MUST(madvise(plain, PAGE, MADV_DONTFORK));
}
