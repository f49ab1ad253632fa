#include "guest.h"
#include <stdarg.h>

__thread const char *speaker = "main";
__thread char reported[1 << 14];
bool recording;

// Nothing here allocates, since the heap is among the things that get wrecked.
static struct {
	char label[128], value[256];
} records[512];
static int record_count;

void report(const char *format, ...)
{
	char line[1024];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(line, sizeof line, format, arguments);
	va_end(arguments);
	size_t used = strlen(reported);
	snprintf(reported + used, sizeof reported - used, "%s: %s\n", speaker, line);
}

// The result lasts for the next fifteen calls.
const char *text(const char *format, ...)
{
	static __thread char buffers[16][512];
	static __thread unsigned next;
	char *buffer = buffers[next++ % COUNT(buffers)];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(buffer, sizeof *buffers, format, arguments);
	va_end(arguments);
	return buffer;
}

void same_text(const char *label, const char *value)
{
	const char *key = text("%s %s", speaker, label);
	if (recording) {
		if (record_count == COUNT(records))
			abort();
		snprintf(records[record_count].label, sizeof records->label, "%s", key);
		snprintf(records[record_count++].value, sizeof records->value, "%s", value);
		return;
	}
	for (int i = 0; i < record_count; i++) {
		if (strcmp(records[i].label, key) != 0)
			continue;
		if (strcmp(records[i].value, value) != 0)
			report("%s was \"%s\" and is \"%s\"", label, records[i].value, value);
		return;
	}
	report("%s was never recorded", label);
}

void same(const char *label, long value)
{
	same_text(label, text("%ld", value));
}

void expect(const char *label, long got, long want)
{
	if (got != want)
		report("%s is %ld, want %ld", label, got, want);
}

void expect_text(const char *label, const char *got, const char *want)
{
	if (strcmp(got, want) != 0)
		report("%s is \"%s\", want \"%s\"", label, got, want);
}

long must(const char *call, long result)
{
	if (result == -1)
		report("%s fails with %s", call, strerrorname_np(errno));
	return result;
}
