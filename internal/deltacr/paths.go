package deltacr

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/procfs"
)

// Files, directories and working directories are saved by path, and opened again on each new mount.

// leadsTo reports whether a path still names a file that is open.
func (s *Stopped) leadsTo(path string, open *unix.Stat_t) bool {
	stat, found := s.statPath(path, unix.O_NOFOLLOW)
	return found && stat.Ino == open.Ino && (stat.Dev == open.Dev || identityOf(&stat) == identityOf(open))
}

// statPath describes what is at a path under the present root.
func (s *Stopped) statPath(path string, flags int) (stat unix.Stat_t, found bool) {
	fd, err := s.container.Root().Open(path, unix.O_PATH|flags)
	if err != nil {
		return stat, false
	}
	defer unix.Close(fd)
	err = unix.Fstat(fd, &stat)
	return stat, err == nil
}

func (p *process) observeDir() (err error) {
	p.now.Dir, err = p.host.Link("cwd")
	return err
}

func (s *Stopped) checkDir(p *process) {
	var stat unix.Stat_t
	switch dir := p.now.Dir; {
	case inProc(dir):
		p.cannotSave("works in the /proc entry %q", dir)
	case unix.Stat(p.host.Path("cwd"), &stat) != nil || !s.leadsTo(dir, &stat):
		p.cannotSave("works in the deleted directory %q", strings.TrimSuffix(dir, deletedSuffix))
	}
}

// needsDir reports whether a process's working directory must be set. Entering a root moves "/" by itself.
func (r *Restore) needsDir(m *member) bool {
	dir := m.target.Dir
	return m.process == nil || m.now.Dir != dir || r.switching && dir != "/" && r.container.Layered(dir)
}

func (r *Restore) openDir(path string) (int, error) {
	if r.dirs[path] == 0 {
		fd, err := r.own.keep(r.root.Open(path, unix.O_PATH|unix.O_DIRECTORY))
		if err != nil {
			return -1, err
		}
		r.dirs[path] = fd
	}
	return r.dirs[path], nil
}

// openPaths opens the target's files that no live description serves. Directories go first, since
// opening a file for writing copies its directory up, which reorders the entries.
func (r *Restore) openPaths() (err error) {
	for _, directories := range []bool{true, false} {
		for i := range r.sources {
			if f := &r.target.Files[i]; f.Path != "" && r.sources[i].live == nil && (f.Kind == directory) == directories {
				if r.sources[i].fd, err = r.openPath(f); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (r *Restore) openPath(f *File) (int, error) {
	flags := f.Flags
	if flags&unix.O_TMPFILE == unix.O_TMPFILE {
		flags &^= unix.O_TMPFILE // it has been given a name since
	}
	fd, err := r.own.keep(r.root.Open(f.Path, flags))
	switch {
	case err != nil || f.Offset == 0:
	case f.Kind == directory:
		err = seekToUnread(fd, f)
	default:
		_, err = unix.Seek(fd, f.Offset, unix.SEEK_SET)
	}
	return fd, err
}

// unreadEntries returns the names that a directory's reader has yet to get.
func (s *Stopped) unreadEntries(f *openFile) ([]string, error) {
	fd, err := s.take(f.holder, f.number)
	if err != nil {
		return nil, err
	}
	names, err := procfs.ReadDir(fd)
	_, rewound := unix.Seek(fd, f.Offset, unix.SEEK_SET)
	return names, errors.Join(err, rewound)
}

// seekToUnread finds the place in a newly opened directory that has the unread entries after it, and no others.
func seekToUnread(fd int, f *File) error {
	unread := make(map[string]bool, len(f.Unread))
	for _, name := range f.Unread {
		unread[name] = true
	}
	var place int64
	found := false
	buffer := make([]byte, 32<<10)
	for {
		n, err := unix.Getdents(fd, buffer)
		if err != nil {
			return fmt.Errorf("read %s: %w", f.Path, err)
		} else if n == 0 {
			_, err = unix.Seek(fd, place, unix.SEEK_SET)
			return err
		}
		// A struct linux_dirent64 has the offset of the next at 8, its own length at 16, and its name at 19.
		for entry := buffer[:n]; len(entry) > 0; entry = entry[binary.LittleEndian.Uint16(entry[16:]):] {
			name := unix.ByteSliceToString(entry[19:])
			switch {
			case unread[name]:
				found = true
			case !found:
				place = int64(binary.LittleEndian.Uint64(entry[8:]))
			case name != "." && name != "..":
				return refuse("a process is midway through reading the directory %q", f.Path)
			}
		}
	}
}
