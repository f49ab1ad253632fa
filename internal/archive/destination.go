package archive

import (
	"archive/tar"
	"errors"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// maxLinks is the kernel's own limit on links in one path.
const maxLinks = 40

// destination is where a stream's top-level entry goes: at name in dir, or merged into dir for ".".
type destination struct {
	dir  *os.File
	name string
	// path is the user's name for that place.
	path string
}

// place applies the rules of `cp -a` to a top-level entry called top, of the tar type kind.
func (t tree) place(path, top string, kind byte) (destination, error) {
	dir, err := t.open(path, unix.O_DIRECTORY)
	_, last := split(path)
	mustBeDirectory := last == "." || last == ".." || (strings.HasSuffix(path, "/") && kind != tar.TypeDir)
	if errors.Is(err, fs.ErrNotExist) && mustBeDirectory {
		dir, err = t.makeAll(path)
	}
	switch {
	case err == nil && top == ".":
		return destination{dir, top, strings.TrimRight(path, "/")}, nil
	case err == nil:
		return destination{dir, top, strings.TrimRight(path, "/") + "/" + top}, nil
	case mustBeDirectory, !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR):
		return destination{}, err
	}
	for range maxLinks {
		above, name := split(path)
		dir, err := t.makeAll(above)
		if err != nil {
			return destination{}, err
		}
		target, err := readLink(dir, name)
		if err != nil || kind != tar.TypeReg {
			return destination{dir, name, path}, nil
		}
		dir.Close()
		// An earlier copy out of a sandbox may have left this link, pointing anywhere.
		if t == host {
			return destination{}, invalid("is a symbolic link; name the file itself")
		}
		if path = target; !strings.HasPrefix(target, "/") {
			path = above + "/" + target
		}
	}
	return destination{}, unix.ELOOP
}
