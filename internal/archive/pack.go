package archive

import (
	"archive/tar"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/kernel"
)

type inode struct{ device, number uint64 }

type packer struct {
	stream *tar.Writer
	notice func(string) error
	// linked holds the first name of each file that has several.
	linked map[inode]string
	buffer []byte
}

func pack(stream *tar.Writer, from tree, path string, notice func(string) error) error {
	top, err := from.open(path, unix.O_NOFOLLOW)
	if err != nil {
		return at(path, err)
	}
	defer top.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(fdOf(top), &stat); err != nil {
		return at(path, err)
	}
	if kind := uncopyable(top, &stat); kind != "" {
		return at(path, invalid("cannot copy "+kind))
	}
	_, name := split(path)
	if name == ".." {
		name = "."
	}
	p := packer{stream: stream, notice: notice, linked: map[inode]string{}, buffer: make([]byte, 128<<10)}
	if err := p.add(top, strings.TrimRight(path, "/"), name); err != nil {
		return err
	}
	return stream.Close()
}

// uncopyable says what f is if a stream cannot carry it.
func uncopyable(f *os.File, stat *unix.Stat_t) string {
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFSOCK:
		return "a socket"
	case unix.S_IFCHR, unix.S_IFBLK:
		return "a device"
	}
	// What these show depends on who reads them, and the daemon is the host's root.
	var system unix.Statfs_t
	if unix.Fstatfs(fdOf(f), &system) == nil && (system.Type == unix.PROC_SUPER_MAGIC || system.Type == unix.SYSFS_MAGIC) {
		return "the kernel's own files"
	}
	return ""
}

// add writes the O_PATH descriptor f, which the user knows as path, under name.
func (p *packer) add(f *os.File, path, name string) error {
	var stat unix.Stat_t
	if err := unix.Fstat(fdOf(f), &stat); err != nil {
		return at(path, err)
	}
	if kind := uncopyable(f, &stat); kind != "" {
		return p.notice(fmt.Sprintf("skipped %q: %s", path, kind))
	}
	header := &tar.Header{
		Name:    name,
		Mode:    int64(stat.Mode & 0o7777),
		ModTime: time.Unix(stat.Mtim.Unix()),
		Format:  tar.FormatPAX,
	}
	kind := stat.Mode & unix.S_IFMT
	if kind == unix.S_IFDIR {
		return p.addDirectory(f, path, header)
	}
	if stat.Nlink > 1 {
		id := inode{stat.Dev, stat.Ino}
		if first, seen := p.linked[id]; seen {
			header.Typeflag, header.Linkname = tar.TypeLink, first
			return p.stream.WriteHeader(header)
		}
		p.linked[id] = name
	}
	switch kind {
	case unix.S_IFLNK:
		target, err := readLink(f, "")
		if err != nil {
			return at(path, err)
		}
		header.Typeflag, header.Linkname = tar.TypeSymlink, target
	case unix.S_IFIFO:
		header.Typeflag = tar.TypeFifo
	default:
		header.Typeflag, header.Size = tar.TypeReg, stat.Size
		return at(path, p.addContents(f, header))
	}
	return p.stream.WriteHeader(header)
}

func (p *packer) addContents(f *os.File, header *tar.Header) error {
	// Opening the name again could meet a FIFO or a link that has replaced the file.
	contents, err := os.Open(kernel.DescriptorPath(fdOf(f)))
	if err != nil {
		return err
	}
	defer contents.Close()
	if err := p.stream.WriteHeader(header); err != nil {
		return err
	}
	n, err := io.CopyBuffer(p.stream, io.LimitReader(contents, header.Size), p.buffer)
	if err == nil && n < header.Size {
		return invalid("the file shrank during the copy")
	}
	return err
}

func (p *packer) addDirectory(f *os.File, path string, header *tar.Header) error {
	dir, err := openChild(f, ".", unix.O_DIRECTORY, 0)
	if err != nil {
		return at(path, err)
	}
	names, err := dir.Readdirnames(0)
	dir.Close()
	if err != nil {
		return at(path, err)
	}
	header.Typeflag = tar.TypeDir
	header.Name += "/"
	if err := p.stream.WriteHeader(header); err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range names {
		child, err := openChild(f, name, unix.O_PATH, 0)
		if err == unix.ENOENT {
			continue // Deleted since the listing.
		}
		if err != nil {
			return at(path+"/"+name, err)
		}
		err = p.add(child, path+"/"+name, header.Name+name)
		child.Close()
		if err != nil {
			return err
		}
	}
	return nil
}
