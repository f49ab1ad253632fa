package kernel

import (
	"errors"
	"flag"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

var seed = flag.Uint64("seed", 1, "seed of the random tests")

// arena is a private mapping of the test's own.
type arena struct {
	t          *testing.T
	memory     []byte
	start, end uint64
	pagemap    int
}

func newArena(t *testing.T, pages int) *arena {
	t.Helper()
	memory, err := unix.Mmap(-1, 0, pages*PageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Munmap(memory)) })
	_ = unix.Madvise(memory, unix.MADV_NOHUGEPAGE) // it fails only where there are no huge pages
	start := uint64(uintptr(unsafe.Pointer(&memory[0])))
	return &arena{t, memory, start, start + uint64(len(memory)), open(t, "/proc/self/pagemap", unix.O_RDONLY)}
}

// newTrackedArena returns one whose pages are all present and protected.
func newTrackedArena(t *testing.T, pages int) *arena {
	t.Helper()
	a := newArena(t, pages)
	check(t, unix.Madvise(a.memory, unix.MADV_POPULATE_WRITE))
	check(t, TrackWrites(newUserfaultfd(t), a.start, a.end))
	a.scan(takeWritten)
	return a
}

func newUserfaultfd(t *testing.T) int {
	t.Helper()
	uffd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, UserfaultfdFlags, 0, 0)
	if errno != 0 {
		t.Fatal("userfaultfd:", errno)
	}
	closeAtEnd(t, int(uffd))
	check(t, EnableWriteTracking(int(uffd)))
	return int(uffd)
}

var (
	peekWritten = Query{All: PageWritten, Report: PageWritten}
	takeWritten = Query{All: PageWritten, Report: PageWritten, Protect: true}
)

func (a *arena) page(n int) []byte { return a.memory[n*PageSize:][:PageSize] }

// scan returns the numbers of the selected pages as they are reported, with any repeats.
func (a *arena) scan(q Query) (pages []int) {
	a.t.Helper()
	regions, err := Scan(a.pagemap, a.start, a.end, q, nil)
	check(a.t, err)
	for _, r := range regions {
		for addr := r.Start; addr < r.End; addr += PageSize {
			pages = append(pages, int((addr-a.start)/PageSize))
		}
	}
	return pages
}

func (a *arena) expect(q Query, want ...int) {
	a.t.Helper()
	if got := a.scan(q); !slices.Equal(got, want) {
		a.t.Fatalf("%+v selects the pages %v, want %v", q, got, want)
	}
}

func TestScanFindsExactlyTheWrittenPages(t *testing.T) {
	const pages = 3000
	r, a := rand.New(rand.NewPCG(*seed, 0)), newTrackedArena(t, pages)
	for range 40 {
		var written []int
		odds := 1 + r.IntN(1<<r.IntN(11))
		for n := range pages {
			if r.IntN(odds) == 0 {
				a.page(n)[r.IntN(PageSize)]++
				written = append(written, n)
			}
		}
		a.expect(peekWritten, written...)
		a.expect(takeWritten, written...)
		a.expect(peekWritten)
	}
}

func TestScanOfMoreRegionsThanTheKernelsBuffer(t *testing.T) {
	a := newTrackedArena(t, 4000)
	for _, count := range []int{511, 512, 513, 1023, 1024, 1025, 2000} {
		for _, room := range []int{1, 600, 5000} {
			earlier := Region{Start: 1, End: 2}
			want := []Region{earlier}
			for i := range count {
				a.page(2 * i)[0]++
				start := a.start + uint64(2*i)*PageSize
				want = append(want, Region{start, start + PageSize, PageWritten})
			}
			for _, q := range []Query{peekWritten, takeWritten} {
				got, err := Scan(a.pagemap, a.start, a.end, q, append(make([]Region, 0, room), earlier))
				if err != nil || !slices.Equal(got, want) {
					t.Fatalf("%+v with room for %d gave %d regions and %v, want %d in order", q, room, len(got), err, len(want))
				}
			}
			a.expect(peekWritten)
		}
	}
}

func TestTheKernelsWritesCountAndItsReadsDoNot(t *testing.T) {
	a, zero := newTrackedArena(t, 8), open(t, "/dev/zero", unix.O_RDONLY)
	_, err := unix.Read(zero, a.memory[3*PageSize-1:][:2])
	check(t, err)
	_, err = unix.Write(open(t, t.TempDir()+"/copy", unix.O_WRONLY|unix.O_CREAT), a.memory)
	check(t, err)
	_, err = unix.Pwrite(open(t, "/proc/self/mem", unix.O_WRONLY), []byte{1}, int64(a.start)+6*PageSize)
	check(t, err)
	a.expect(takeWritten, 2, 3, 6)
}

func TestDroppedPageCountsAsWritten(t *testing.T) {
	a := newTrackedArena(t, 8)
	check(t, unix.Madvise(a.page(5), unix.MADV_DONTNEED))
	a.expect(takeWritten, 5)
}

func TestHolesScanAsWrittenForetellsDroppedPageTables(t *testing.T) {
	const pages = 3 * 512
	a := newTrackedArena(t, pages)
	check(t, unix.Madvise(a.memory, unix.MADV_DONTNEED))
	if seen := len(a.scan(peekWritten)); HolesScanAsWritten() && seen != pages {
		t.Errorf("the scan sees only %d of %d dropped pages", seen, pages)
	}
	a.expect(Query{Any: PagePresent | PageSwapped, Report: PagePresent})
}

func TestQueriesCombineCategories(t *testing.T) {
	a := newArena(t, 6)
	a.page(1)[0], a.page(4)[0] = 1, 1
	check(t, unix.Madvise(a.page(2), unix.MADV_POPULATE_READ))
	check(t, TrackWrites(newUserfaultfd(t), a.start+4*PageSize, a.end))
	a.expect(Query{All: PagePresent}, 1, 2, 4)
	a.expect(Query{All: PagePresent, None: PageZero}, 1, 4)
	a.expect(Query{All: PagePresent | PageTracked}, 4)
	a.expect(Query{None: PageTracked}, 0, 1, 2, 3)
	a.expect(Query{Any: PageZero | PageTracked}, 2, 4, 5)
	a.expect(Query{All: PageFile})
}

func TestFailuresKeepTheirErrno(t *testing.T) {
	a := newTrackedArena(t, 2)
	if err := TrackWrites(newUserfaultfd(t), a.start, a.end); !errors.Is(err, unix.EBUSY) {
		t.Errorf("a second tracker got %v", err)
	}
	if _, err := Scan(a.pagemap, a.start+1, a.end, peekWritten, nil); !errors.Is(err, unix.EINVAL) {
		t.Errorf("an unaligned scan returned %v", err)
	}
}
