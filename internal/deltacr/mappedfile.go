package deltacr

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/container"
	"github.com/deltabox/deltabox/internal/kernel"
	"github.com/deltabox/deltabox/internal/pages"
	"github.com/deltabox/deltabox/internal/procfs"
)

// MappedFile is the content behind a mapping or an executable. A private mapping outlives the mount
// that it was made on, and the file may be replaced or deleted meanwhile. So the first checkpoint that
// meets a file anchors it: to that checkpoint's own files, or else to a copy in the page store.
type MappedFile struct {
	Path string
	Identity
	View    []string   // the layers in which it is at Path
	Content pages.Slot // Absent unless it was copied

	anchored bool
}

// Identity tells a file from one that has replaced it, and from itself after a change.
type Identity struct {
	Inode             uint64
	Size              int64
	Modified, Changed int64
}

func identityOf(stat *unix.Stat_t) Identity {
	return Identity{stat.Ino, stat.Size, stat.Mtim.Nano(), stat.Ctim.Nano()}
}

func (f *MappedFile) same(other *MappedFile) bool {
	return f == other || f != nil && other != nil && f.Identity == other.Identity
}

// fileKey is how /proc/PID/maps names a file.
type fileKey struct{ dev, inode uint64 }

// fileFinder identifies mapped files during one operation.
type fileFinder struct {
	// changed says that files on the present mount may not be what they were at the last operation.
	changed bool
	byKey   map[fileKey]*MappedFile
	known   map[Identity]*MappedFile
}

func newFileFinder(changed bool) fileFinder {
	return fileFinder{changed, map[fileKey]*MappedFile{}, map[Identity]*MappedFile{}}
}

func mapFilesLink(start, end uint64) string { return fmt.Sprintf("map_files/%x-%x", start, end) }

// observeBacking finds what an area maps, and adds it to files.
func (s *Stopped) observeBacking(p *process, a *area, m procfs.Mapping, before *Mapping, files map[fileKey]*MappedFile) (err error) {
	if m.Inode == 0 && m.Dev == 0 || m.Name == "/dev/zero" && !m.Shared {
		if a.Special == "" && m.Name != "" && m.Name != "[heap]" && m.Name != "[stack]" && m.Name != "/dev/zero" && !strings.HasPrefix(m.Name, "[anon:") {
			a.foreign = true
			p.cannotSave("has the mapping %s", m.Name)
		}
		return nil
	}
	key, current := fileKey{m.Dev, m.Inode}, m.Dev == s.container.Root().Dev()
	if a.File = s.mapped.byKey[key]; a.File == nil {
		if a.File = p.space.files[key]; a.File == nil || current && s.mapped.changed {
			a.File, err = s.identifyFile(p, mapFilesLink(m.Start, m.End), a.File)
		}
		if s.mapped.byKey[key] = a.File; a.File == nil {
			a.foreign = true
			p.cannotSave("maps %s", nameObject(m.Name))
			return err
		}
	}
	a.Offset, files[key] = m.Offset, a.File

	if a.tracked && before != nil {
		a.Flags |= before.Flags & openedForWriting
	} else if m.Shared || current {
		var link unix.Stat_t
		if err := unix.Lstat(p.host.Path(mapFilesLink(m.Start, m.End)), &link); err != nil {
			return err
		}
		if link.Mode&unix.S_IWUSR != 0 {
			a.Flags |= openedForWriting
		}
	}
	switch {
	case current && (a.Flags&openedForWriting != 0 || m.Shared && a.File.Changed > s.created.UnixNano()):
		a.Flags |= follows
	case a.Flags&openedForWriting != 0:
		a.foreign = true
		p.cannotSave("maps %s", nameObject(m.Name))
	}
	return nil
}

// identifyFile describes the file behind a link in /proc, or returns nil if it is not a regular file.
func (s *Stopped) identifyFile(p *process, link string, before *MappedFile) (*MappedFile, error) {
	var stat unix.Stat_t
	name, err := p.host.Link(link)
	if err == nil {
		err = unix.Stat(p.host.Path(link), &stat)
	}
	if err != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG || !path.IsAbs(name) {
		return nil, err
	}
	file := &MappedFile{Path: name, Identity: identityOf(&stat)}
	for _, known := range []*MappedFile{before, s.mapped.known[file.Identity]} {
		if known.same(file) && known.Path == file.Path {
			file = known
		}
	}
	s.mapped.known[file.Identity] = file
	return file, nil
}

// looseFile is a mapped file that no checkpoint has anchored yet.
type looseFile struct {
	link   string // leads to its content
	atPath bool
}

// findLooseFiles adds those of a process.
func (s *Stopped) findLooseFiles(p *process, loose map[*MappedFile]looseFile) (err error) {
	look := func(f *MappedFile, link string) {
		if _, seen := loose[f]; !seen && !f.anchored {
			loose[f] = looseFile{p.host.Path(link), s.atPath(f.Path, f.Identity)}
		}
	}
	if exe := p.space.exe; exe == nil || !exe.anchored {
		if p.space.exe, err = s.identifyFile(p, "exe", nil); p.space.exe == nil {
			return errors.Join(err, refuse("has no executable"))
		}
	}
	// The kernel lets a blank take on only an executable that it could run, so any other is copied.
	if exe := p.host.Path("exe"); !p.space.exe.anchored && !runnable(exe) {
		loose[p.space.exe] = looseFile{link: exe}
	}
	look(p.space.exe, "exe")
	for _, a := range p.areas {
		if a.File == nil || a.File.anchored {
			continue
		}
		if look(a.File, mapFilesLink(a.Start, a.End)); a.Flags&follows != 0 && !loose[a.File].atPath {
			p.cannotSave("maps the deleted file %q", strings.TrimSuffix(a.File.Path, deletedSuffix))
		}
	}
	return nil
}

func runnable(path string) bool {
	var stat unix.Stat_t
	return unix.Stat(path, &stat) == nil && stat.Mode&0o111 != 0
}

// atPath reports whether a path leads to a certain file.
func (s *Stopped) atPath(name string, wanted Identity) bool {
	stat, found := s.statPath(name, 0)
	return found && identityOf(&stat) == wanted
}

// anchor returns how many pages it took.
func (s *Stopped) anchor(f *MappedFile, loose looseFile, view []string) (int, error) {
	if f.View, f.Content = view, pages.Absent; loose.atPath {
		return 0, nil
	}
	content, err := os.Open(loose.link)
	if err != nil {
		return 0, err
	}
	defer content.Close()
	count := int(f.Size/kernel.PageSize) + 1
	if f.Content, err = s.pages.Append(count); err != nil {
		return 0, err
	}
	f.View = nil
	return count, s.eachPart(f, func(part []byte) error {
		_, err := io.ReadFull(content, part)
		return err
	})
}

func (s *Stopped) eachPart(f *MappedFile, use func([]byte) error) error {
	for slot, left := f.Content, int(f.Size); left > 0; {
		part := s.pages.Bytes(slot, left/kernel.PageSize+1)
		part = part[:min(len(part), left)]
		if err := use(part); err != nil {
			return fmt.Errorf("copy %s: %w", f.Path, err)
		}
		slot, left = slot+pages.Slot(len(part)/kernel.PageSize), left-len(part)
	}
	return nil
}

// openMapped opens the content of a mapping, given the mapping's flags.
func (r *Restore) openMapped(f *MappedFile, flags MappingFlags) (int, error) {
	switch {
	case flags&openedForWriting != 0:
		return r.own.keep(r.root.Open(f.Path, unix.O_RDWR))
	case flags&follows != 0:
		return r.own.keep(r.root.Open(f.Path, unix.O_RDONLY))
	case f.Content != pages.Absent:
		return r.openCopy(f)
	}
	var stat unix.Stat_t
	// Opening what has taken its place could block, if that is a FIFO.
	fd, err := r.own.keep(r.root.Open(f.Path, unix.O_PATH))
	if (err != nil || unix.Fstat(fd, &stat) != nil || identityOf(&stat) != f.Identity) && r.container.Layered(f.Path) {
		var view *os.File
		if view, err = r.view(f.View); err != nil {
			return -1, err
		}
		fd, err = r.own.keep(container.OpenIn(view, f.Path, unix.O_PATH))
	}
	if err != nil || unix.Fstat(fd, &stat) != nil || stat.Size != f.Size || stat.Mtim.Nano() != f.Modified {
		return -1, refuse("needs %q, which has changed on the host since the checkpoint", f.Path)
	}
	return r.own.keep(reopen(fd, unix.O_RDONLY))
}

func (r *Restore) openCopy(f *MappedFile) (int, error) {
	name := path.Base(strings.TrimSuffix(f.Path, deletedSuffix))
	fd, err := unix.MemfdCreate(name[:min(len(name), 200)], unix.MFD_CLOEXEC|unix.MFD_EXEC)
	if err != nil {
		return -1, err
	}
	copied := os.NewFile(uintptr(fd), name)
	defer copied.Close()
	if err := r.eachPart(f, func(part []byte) error {
		_, err := copied.Write(part)
		return err
	}); err != nil {
		return -1, err
	}
	return r.own.keep(reopen(fd, unix.O_RDONLY))
}
