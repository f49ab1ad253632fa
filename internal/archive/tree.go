package archive

import (
	"errors"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// tree resolves the paths that a caller names: inside a guest's root or, with none, on the host.
type tree struct{ root *os.File }

var host tree

// open returns an O_PATH descriptor.
func (t tree) open(path string, flags int) (*os.File, error) {
	if t == host {
		return os.OpenFile(path, flags|unix.O_PATH, 0)
	}
	how := unix.OpenHow{
		Flags:   uint64(flags | unix.O_PATH | unix.O_CLOEXEC),
		Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS,
	}
	for tries := 0; ; tries++ {
		fd, err := unix.Openat2(fdOf(t.root), path, &how)
		if err == nil {
			return os.NewFile(uintptr(fd), path), nil
		}
		// Any rename or mount during a walk through ".." makes the kernel ask for another try.
		if (err != unix.EAGAIN && err != unix.EINTR) || tries == 1000 {
			return nil, err
		}
	}
}

// makeAll opens the directory at path, making it and its parents if need be.
func (t tree) makeAll(path string) (*os.File, error) {
	dir, err := t.open(path, unix.O_DIRECTORY)
	above, name := split(path)
	if !errors.Is(err, fs.ErrNotExist) || above == path {
		return dir, err
	}
	parent, err := t.makeAll(above)
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	if err := t.makeParent(parent, name); err != nil {
		return nil, err
	}
	return t.open(path, unix.O_DIRECTORY)
}

// makeParent makes a directory that the stream has no entry for, unless the name is taken.
func (t tree) makeParent(parent *os.File, name string) error {
	err := unix.Mkdirat(fdOf(parent), name, 0o755)
	if err == unix.EEXIST {
		return nil
	}
	if err != nil || t == host {
		return err
	}
	// The daemon's umask means nothing to a guest.
	dir, err := openChild(parent, name, unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Chmod(0o755)
}

// split parts path at its last name. It cleans nothing: ".." after a link is the kernel's to resolve.
func split(path string) (dir, name string) {
	trimmed := strings.TrimRight(path, "/")
	if trimmed == "" {
		return path, "."
	}
	slash := strings.LastIndexByte(trimmed, '/')
	if slash < 0 {
		return ".", trimmed
	}
	return trimmed[:slash+1], trimmed[slash+1:]
}

// openChild opens one name in dir, and never follows a link.
func openChild(dir *os.File, name string, flags int, mode uint32) (*os.File, error) {
	for {
		fd, err := unix.Openat(fdOf(dir), name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC|unix.O_NOCTTY, mode)
		if err == nil {
			return os.NewFile(uintptr(fd), name), nil
		}
		if err != unix.EINTR {
			return nil, err
		}
	}
}

func readLink(dir *os.File, name string) (string, error) {
	target := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(fdOf(dir), name, target)
	return string(target[:max(n, 0)]), err
}

func fdOf(f *os.File) int { return int(f.Fd()) }
