package deltacr

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/kernel"
)

// Descriptor is an entry of a process's descriptor table.
type Descriptor struct {
	_           struct{} `cbor:",toarray"`
	Number      int
	File        int // an index into State.Files
	CloseOnExec bool
}

// File is an open file description, which descriptors in many processes may share.
type File struct {
	Kind   FileKind
	Path   string // unless it belongs to a pipe or terminal
	Object uint64 // a pipe's ID or a terminal's index
	Flags  int
	Offset int64
	Unread []string // what is left of a directory
}

// FileKind says what a File is open on.
type FileKind uint8

const (
	regularFile FileKind = iota + 1
	directory
	otherPath // a device such as /dev/null, or anything opened with O_PATH
	pipeEnd
	terminalMaster
	terminalSide
)

// changeableFlags are those that F_SETFL can set.
const changeableFlags = unix.O_APPEND | unix.O_NONBLOCK | unix.O_DIRECT | unix.O_NOATIME

const deletedSuffix = " (deleted)"

// descriptor is a live Descriptor.
type descriptor struct {
	number      int
	closeOnExec bool
	file        *openFile
}

// openFile is a live File, and one descriptor that leads to it.
type openFile struct {
	File
	holder  *process
	number  int
	stat    unix.Stat_t
	index   int
	foreign bool
	claimed bool // a restore has a use for it
}

// openFiles is what the observed processes have open.
type openFiles struct {
	all       []*openFile
	byInode   map[fileKey][]*openFile // in the order of kcmp
	pipes     map[uint64]*openFile    // any end of each, by ID
	terminals map[uint64]*liveTerminal
}

func (s *Stopped) observeDescriptors(processes []*process) error {
	s.files = openFiles{byInode: map[fileKey][]*openFile{}, pipes: map[uint64]*openFile{}, terminals: map[uint64]*liveTerminal{}}
	s.observePorts()
	if err := each(processes, s.observeTable); err != nil {
		return err
	}
	clear(s.pipeIDs)
	for id, pipe := range s.files.pipes {
		s.pipeIDs[pipe.stat.Ino] = id
	}
	return nil
}

func (s *Stopped) observeTable(p *process) error {
	numbers, err := p.host.Descriptors()
	if err != nil {
		return err
	}
	p.fds = make([]descriptor, len(numbers))
	for i, number := range numbers {
		info, err := p.host.DescriptorInfo(number)
		if err != nil {
			return err
		}
		f := &openFile{File: File{Flags: info.Flags &^ unix.O_CLOEXEC, Offset: info.Offset}, holder: p, number: number}
		if f, err = s.intern(f, fileKey{info.MountID, info.Inode}); err != nil {
			return err
		}
		if p.fds[i] = (descriptor{number, info.Flags&unix.O_CLOEXEC != 0, f}); info.Locked {
			f.cannotSave("holds a lock or lease on %q", f.Path)
		}
	}
	return nil
}

// intern returns the description that f duplicates, or else classifies and adds f.
func (s *Stopped) intern(f *openFile, key fileKey) (_ *openFile, err error) {
	siblings := s.files.byInode[key]
	at, found := slices.BinarySearchFunc(siblings, f, func(a, b *openFile) int {
		order, failure := kernel.CompareOpenFiles(int(a.holder.host), a.number, int(b.holder.host), b.number)
		if failure != nil {
			err = failure
		}
		return order
	})
	if err != nil {
		return nil, err
	} else if found {
		return siblings[at], nil
	}
	f.index = len(s.files.all)
	s.files.byInode[key], s.files.all = slices.Insert(siblings, at, f), append(s.files.all, f)
	return f, s.classify(f)
}

func (f *openFile) cannotSave(format string, args ...any) {
	f.foreign = true
	f.holder.cannotSave("fd %d %s", f.number, fmt.Sprintf(format, args...))
}

func (s *Stopped) classify(f *openFile) error {
	link := "fd/" + strconv.Itoa(f.number)
	name, err := f.holder.host.Link(link)
	if err != nil {
		return err
	}
	if err := unix.Stat(f.holder.host.Path(link), &f.stat); err != nil {
		// An entry of /proc may be gone with its process.
		f.cannotSave("is %s", nameObject(name))
		return nil
	}
	if f.Flags&unix.O_ASYNC != 0 {
		f.cannotSave("uses signal-driven I/O")
	}
	format, onlyPath := f.stat.Mode&unix.S_IFMT, f.Flags&unix.O_PATH != 0
	switch {
	case strings.HasPrefix(name, "pipe:") && !onlyPath:
		s.observePipe(f)
		return nil
	case format == unix.S_IFCHR && !onlyPath && isTerminal(f.stat.Rdev):
		return s.observeTerminal(f)
	case format == unix.S_IFIFO && !onlyPath:
		f.cannotSave("is the FIFO %q", name)
	case format == unix.S_IFSOCK && !onlyPath:
		f.cannotSave("is %s", s.nameSocket(f))
	case !strings.HasPrefix(name, "/") || inProc(name):
		f.cannotSave("is %s", nameObject(name))
	case format == unix.S_IFREG && !onlyPath:
		f.Kind = regularFile
	case format == unix.S_IFDIR && !onlyPath:
		f.Kind = directory
	default:
		f.Kind = otherPath
	}
	f.Path = name
	return nil
}

// saveDescriptors describes every description, and the tables that lead to them.
func (s *Stopped) saveDescriptors(state *State) (err error) {
	state.Files = make([]File, len(s.files.all))
	for i, f := range s.files.all {
		if !f.foreign && f.Path != "" && !s.leadsTo(f.Path, &f.stat) {
			f.cannotSave("is %s", nameObject(f.Path))
		}
		if f.Kind == directory && f.Offset != 0 && !f.foreign {
			if f.Unread, err = s.unreadEntries(f); err != nil {
				return f.holder.wrap(err)
			}
		}
		state.Files[i] = f.File
	}
	for _, p := range s.processes {
		for _, d := range p.fds {
			p.now.Descriptors = append(p.now.Descriptors, Descriptor{Number: d.number, File: d.file.index, CloseOnExec: d.closeOnExec})
		}
	}
	return nil
}

// source is where a restore gets one of its target's Files.
type source struct {
	live *openFile // a description that is there already, or nil
	fd   int       // the daemon's copy, or 0 if it needs none
}

// claimDescriptions finds the live descriptions that can serve as the target's.
func (r *Restore) claimDescriptions() error {
	r.sources = make([]source, len(r.target.Files))
	for _, m := range r.members {
		for _, d := range m.target.Descriptors {
			source, wanted := &r.sources[d.File], &r.target.Files[d.File]
			live := r.live[m.target.Pid].fileAt(d.Number)
			if wanted.Kind == terminalMaster && r.keepsTerminal[wanted.Object] {
				live = r.files.terminals[wanted.Object].master
			}
			if source.live == nil && live != nil && r.canServe(live, wanted) {
				source.live, live.claimed = live, true
			}
		}
	}
	// Copies are taken now, because their holders may be about to end.
	for _, m := range r.members {
		for _, d := range m.target.Descriptors {
			source, wanted := &r.sources[d.File], &r.target.Files[d.File]
			live := source.live
			if live == nil || source.fd != 0 || m.fileAt(d.Number) == live && live.Flags == wanted.Flags && live.Offset == wanted.Offset {
				continue
			}
			var err error
			if source.fd, err = r.take(live.holder, live.number); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *process) descriptorAt(number int) *descriptor {
	if p == nil {
		return nil
	}
	if i, found := slices.BinarySearchFunc(p.fds, number, func(d descriptor, number int) int { return d.number - number }); found {
		return &p.fds[i]
	}
	return nil
}

func (p *process) fileAt(number int) *openFile {
	if d := p.descriptorAt(number); d != nil {
		return d.file
	}
	return nil
}

func (r *Restore) canServe(live *openFile, wanted *File) bool {
	if live.foreign || live.claimed || live.Kind != wanted.Kind || live.Path != wanted.Path || live.Object != wanted.Object ||
		(live.Flags^wanted.Flags)&^changeableFlags != 0 {
		return false
	}
	switch wanted.Kind {
	case pipeEnd:
		return r.keepsPipe[wanted.Object]
	case terminalMaster, terminalSide:
		return r.keepsTerminal[wanted.Object]
	case directory:
		// An offset means something only to the description that gave it.
		if live.Offset != 0 || wanted.Offset != 0 {
			return false
		}
	}
	return !r.switching || !r.container.Layered(wanted.Path)
}

// restoreDescriptions opens the descriptions of pipes and terminals, and sets the state of those that are reused.
func (r *Restore) restoreDescriptions() (err error) {
	for i := range r.sources {
		source, wanted := &r.sources[i], &r.target.Files[i]
		switch {
		case source.live != nil && source.fd == 0, source.live == nil && wanted.Path != "":
			continue
		case source.live != nil && source.live.Offset != wanted.Offset:
			_, err = unix.Seek(source.fd, wanted.Offset, unix.SEEK_SET)
		case source.live != nil:
		case wanted.Kind == pipeEnd:
			source.fd, err = r.openPipeEnd(wanted)
		default:
			source.fd, err = r.openTerminalEnd(wanted)
		}
		if err == nil && wanted.Flags&unix.O_PATH == 0 {
			_, err = unix.FcntlInt(uintptr(source.fd), unix.F_SETFL, wanted.Flags)
		}
		if err != nil {
			return fmt.Errorf("restore an open file: %w", err)
		}
	}
	return nil
}

// closeStaleDescriptors closes those that are not the target's, and returns the target's that are missing.
func (r *Restore) closeStaleDescriptors(m *member, l *loans) (missing []Descriptor) {
	right := make(map[int]bool, len(m.fds))
	for _, d := range m.target.Descriptors {
		live := m.descriptorAt(d.Number)
		if live == nil || live.file == nil || live.file != r.sources[d.File].live {
			missing = append(missing, d)
			continue
		}
		if right[d.Number] = true; live.closeOnExec != d.CloseOnExec {
			l.setCloseOnExec(d.Number, d.CloseOnExec)
		}
	}
	for _, d := range m.fds {
		if !right[d.number] {
			l.close(d.number)
		}
	}
	return missing
}
