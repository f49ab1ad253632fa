package kernel

import (
	"fmt"
	"runtime"
	"slices"
	"unsafe"
)

// Category is a set of the page categories of PAGEMAP_SCAN.
type Category uint64

// From linux/fs.h.
const (
	PageTracked Category = 1 << 0 // PAGE_IS_WPALLOWED
	PageWritten Category = 1 << 1
	PageFile    Category = 1 << 2
	PagePresent Category = 1 << 3
	PageSwapped Category = 1 << 4
	PageZero    Category = 1 << 5

	pagemapScan    = 0xc0606610
	scanWPMatching = 1
)

// AddressLimit is the end of a process's address space under four-level paging.
const AddressLimit = 0x7ffffffff000

// Region is a run of pages of the same categories.
type Region struct {
	Start, End uint64
	Is         Category
}

// Query selects the pages that have every category in All, none in None and, if it is set, one in Any.
type Query struct {
	All, None, Any Category
	Report         Category // the categories to tell regions apart by
	Protect        bool     // write-protect what is selected
}

type scanArgs struct {
	size, flags, start, end, walkEnd uint64
	vec, vecLen, _                   uint64
	inverted, mask, anyOf, report    Category
}

// Scan appends to regions the pages from start to end that q selects.
func Scan(pagemap int, start, end uint64, q Query, regions []Region) ([]Region, error) {
	args := scanArgs{
		size: uint64(unsafe.Sizeof(scanArgs{})), start: start, end: end,
		inverted: q.None, mask: q.All | q.None, anyOf: q.Any, report: q.Report,
	}
	if q.Protect {
		args.flags = scanWPMatching
	}
	var pin runtime.Pinner
	defer pin.Unpin()
	for args.start < end {
		// The kernel works through a buffer of 512 regions. Given more room than that, it can report
		// the walk_end of an earlier pass, and the next call would repeat regions. It also allocates
		// as much as it is given room for.
		room := min((end-args.start)/PageSize+1, 512)
		regions = slices.Grow(regions, int(room))
		free := &regions[:cap(regions)][len(regions)]
		pin.Pin(free)
		args.vec, args.vecLen = uint64(uintptr(unsafe.Pointer(free))), room
		n, err := Ioctl(pagemap, pagemapScan, &args)
		if err != nil {
			return regions, fmt.Errorf("scan page tables: %w", err)
		}
		regions = regions[:len(regions)+n]
		args.start = args.walkEnd
	}
	return regions, nil
}
