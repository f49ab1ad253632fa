package deltacr

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/kernel"
	"github.com/deltabox/deltabox/internal/pages"
	"github.com/deltabox/deltabox/internal/ptrace"
)

const (
	resident = kernel.PagePresent | kernel.PageSwapped
	// scanGap is how much memory can be walked in the time that another system call takes.
	scanGap = 1 << 20
	// maxVectors is IOV_MAX.
	maxVectors = 1024
)

// survey is how a process's pages differ from its space's tree.
type survey struct {
	dirty   spans // written
	dropped spans // read as zeros or as their file, whatever they held
}

// survey finds what has happened to the pages of the tracked areas. Only resident pages are ever
// protected, since protecting the empty reservations of Node, Go or a JVM would fill in page tables.
func (p *process) survey(protect bool) (survey, error) {
	s := p.space
	// The kernel has a quick walk for exactly this query. It also selects what is not resident.
	suspects, err := s.find(everywhere, kernel.Query{All: kernel.PageWritten, Report: kernel.PageWritten})
	if err != nil {
		return survey{}, err
	}
	anonymous := p.covered(func(a *area) bool { return a.tracked && a.File == nil })
	files := p.covered(func(a *area) bool { return a.tracked && a.File != nil })
	if !kernel.HolesScanAsWritten() {
		holes, err := s.find(anonymous, kernel.Query{None: resident, Report: resident})
		if suspects = suspects.union(holes); err != nil {
			return survey{}, err
		}
	}
	first, err := s.surveyAnonymous(suspects.intersect(anonymous), anonymous, protect)
	if err != nil {
		return survey{}, err
	}
	second, err := s.surveyFiles(suspects.intersect(files), files, protect)
	return survey{first.dirty.union(second.dirty), first.dropped.union(second.dropped)}, err
}

func (s *space) surveyAnonymous(suspects, areas spans, protect bool) (found survey, err error) {
	query := kernel.Query{All: kernel.PageWritten, Any: resident, Report: kernel.PageZero, Protect: protect}
	regions, err := s.scan(suspects.bridged(scanGap).intersect(areas), query)
	for _, r := range regions {
		if r.Is&kernel.PageZero == 0 {
			found.dirty = found.dirty.add(r.Start, r.End)
		}
	}
	found.dropped = suspects.minus(found.dirty)
	return found, err
}

// surveyFiles also looks at every page that had been written before. Dropping one reverts it to the
// file's, and leaves it protected.
func (s *space) surveyFiles(suspects, areas spans, protect bool) (found survey, err error) {
	var copied, intact, markers spans
	for _, a := range areas {
		for _, r := range s.tree.Runs(a.start, a.end) {
			copied = copied.add(r.Start, r.End)
		}
	}
	query := kernel.Query{Any: resident, Report: resident | kernel.PageWritten | kernel.PageFile, Protect: protect}
	regions, err := s.scan(suspects.union(copied).bridged(scanGap/16).intersect(areas), query)
	for _, r := range regions {
		switch {
		case r.Is&kernel.PageFile != 0:
		case r.Is&kernel.PageWritten != 0:
			found.dirty = found.dirty.add(r.Start, r.End)
		case r.Is&kernel.PagePresent != 0:
			intact = intact.add(r.Start, r.End)
		default:
			// Swapped out, or dropped: the two look alike, so the page is read again.
			markers = markers.add(r.Start, r.End)
		}
	}
	found.dirty = found.dirty.union(markers.intersect(copied))
	found.dropped = copied.minus(intact).minus(found.dirty)
	return found, err
}

// saveMemory puts the pages that have changed into the store, and returns how many there were.
func (s *Stopped) saveMemory(p *process) (count int, err error) {
	space := p.space
	found, err := p.survey(true)
	if err != nil {
		// Some pages may have been protected with no record of it, so none can be trusted.
		s.forgetSpace(p.host)
		return 0, err
	}
	if space.incomplete {
		unknown := slices.DeleteFunc(space.tree.Runs(0, kernel.AddressLimit), func(r pages.Run) bool { return r.Slot != pages.Unknown })
		found.dirty = found.dirty.union(spansOf(unknown).minus(found.dropped))
	}
	runs := found.dirty.runs(nil, pages.Unknown)
	for _, r := range runs {
		count += r.Pages()
	}
	next, err := s.pages.Append(count)
	if err == nil {
		for i := range runs {
			runs[i].Slot, next = next, next+pages.Slot(runs[i].Pages())
		}
		err = s.movePages(p, runs, fromProcess)
	}
	if space.incomplete = err != nil; space.incomplete {
		runs = found.dirty.runs(nil, pages.Unknown)
	}
	space.tree = space.tree.With(found.dropped.runs(runs, pages.Absent))
	p.now.Memory = space.tree
	return count, err
}

// noteWrites marks the pages that have changed as unknown, ahead of a restore.
func (p *process) noteWrites() error {
	found, err := p.survey(false)
	if err == nil {
		p.space.tree = p.space.tree.With(found.dropped.runs(found.dirty.runs(nil, pages.Unknown), pages.Absent))
		p.space.incomplete = true
	}
	return err
}

// restorePages gives a process, whose mappings are the target's, the target's pages.
func (s *Stopped) restorePages(p *process, target pages.Tree) error {
	var drop ptrace.Batch
	writes := slices.DeleteFunc(p.space.tree.Changes(target), func(r pages.Run) bool {
		if r.Slot == pages.Absent {
			drop.Call("drop pages", unix.SYS_MADVISE, r.Start, r.End-r.Start, unix.MADV_DONTNEED_LOCKED)
		}
		return r.Slot == pages.Absent
	})
	if err := inOrder(func() error { return p.run(&drop) }, func() error { return s.movePages(p, writes, toProcess) }); err != nil {
		return err
	}
	// Our own writes count as writes, so protect the pages again.
	_, err := p.space.scan(spansOf(writes).bridged(scanGap), kernel.Query{All: kernel.PageWritten, Any: resident, Protect: true})
	p.space.tree, p.space.incomplete = target, false
	return err
}

// direction is one way to move pages: quickly where the process itself could, and else by force.
type direction struct {
	prot  int
	quick func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error)
	force func(int, []byte, int64) (int, error)
}

var (
	fromProcess = direction{unix.PROT_READ, unix.ProcessVMReadv, unix.Pread}
	toProcess   = direction{unix.PROT_WRITE, unix.ProcessVMWritev, unix.Pwrite}
)

func (s *Stopped) movePages(p *process, runs []pages.Run, way direction) error {
	m := mover{direction: way, pid: int(p.host)}
	areas := p.areas
	for _, r := range runs {
		for r.Start < r.End {
			for len(areas) > 0 && areas[0].End <= r.Start {
				areas = areas[1:]
			}
			if len(areas) == 0 {
				return fmt.Errorf("no mapping holds the page at %#x", r.Start)
			}
			data := s.pages.Bytes(r.Slot, int((min(r.End, areas[0].End)-r.Start)/kernel.PageSize))
			if areas[0].Prot&way.prot != 0 {
				m.add(r.Start, data)
			} else if n, err := way.force(p.space.mem, data, int64(r.Start)); n != len(data) {
				return shortMove(err)
			}
			r.Start, r.Slot = r.Start+uint64(len(data)), r.Slot+pages.Slot(len(data)/kernel.PageSize)
		}
	}
	m.flush()
	return m.err
}

// mover gathers pages into few system calls.
type mover struct {
	direction
	pid    int
	local  []unix.Iovec
	remote []unix.RemoteIovec
	size   int
	err    error
}

func (m *mover) add(addr uint64, data []byte) {
	m.local = append(m.local, unix.Iovec{Base: &data[0], Len: uint64(len(data))})
	m.remote = append(m.remote, unix.RemoteIovec{Base: uintptr(addr), Len: len(data)})
	// One call moves less than 2 GiB.
	if m.size += len(data); len(m.local) == maxVectors || m.size >= 1<<30 {
		m.flush()
	}
}

func (m *mover) flush() {
	if m.size > 0 && m.err == nil {
		if n, err := m.quick(m.pid, m.local, m.remote, 0); n != m.size {
			m.err = shortMove(err)
		}
	}
	m.local, m.remote, m.size = m.local[:0], m.remote[:0], 0
}

func shortMove(err error) error {
	if err == nil {
		err = unix.EFAULT
	}
	return fmt.Errorf("copy memory: %w", err)
}
