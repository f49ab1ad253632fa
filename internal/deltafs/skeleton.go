package deltafs

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

// buildSkeleton writes the skeleton as the upper directory of a mount on the base alone, and then
// freezes it. That way mount points are made where the base's own symbolic links lead.
func (v *Volume) buildSkeleton(spec Spec) error {
	m, err := v.mountWritable([]string{baseDir})
	if err != nil {
		return err
	}
	defer v.reaper.retire(m)

	root := furnisher{owner: int(spec.IDBase)}
	if root.dir, err = makeDir(m.upper, guestRoot); err != nil {
		return err
	}
	defer closeFD(root.dir)
	if err := unix.Fsetxattr(root.dir, opaqueXattr, []byte("y"), 0); err != nil {
		return err
	}
	if v.base.Default {
		err = v.furnishDefault(root, spec.Hostname)
	} else {
		err = v.showBase(root.dir)
	}
	if err := cmp.Or(err, root.own(".", 0o755)); err != nil {
		return err
	}

	if err := m.openRoot(); err != nil {
		return err
	}
	root.dir = int(m.Root.Fd())
	if err := root.finish(spec); err != nil {
		return err
	}
	return unix.Renameat(m.upper, guestRoot, v.dirFD, skeletonDir+"/"+guestRoot)
}

// showBase makes the base's entries appear in a directory. No redirect can name the base's root, so
// each directory gets one of its own, and the other entries are copied.
func (v *Volume) showBase(dir int) error {
	from, err := openDir(v.dirFD, baseDir)
	if err != nil {
		return err
	}
	defer closeFD(from)
	names, err := readNames(from)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := showBaseEntry(from, name, dir); err != nil {
			return fmt.Errorf("%s: %w", path.Join(v.base.Dir, name), err)
		}
	}
	return nil
}

func showBaseEntry(from int, name string, dir int) error {
	source, err := statEntry(from, name)
	if err != nil {
		return err
	}
	if !source.isDir() {
		return cloneEntry(source, dir)
	}
	if err := unix.Mkdirat(dir, name, 0o700); err != nil {
		return err
	}
	made := entry{dir: dir, name: name}
	return cmp.Or(made.setXattr(redirectXattr, "/"+name), cloneAttributes(source, dir))
}

// furnisher makes entries that the guest's root owns, beneath one directory.
type furnisher struct {
	dir   int
	owner int
}

func (f furnisher) own(name string, mode uint32) error {
	if err := unix.Fchownat(f.dir, name, f.owner, f.owner, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return err
	}
	return unix.Fchmodat(f.dir, name, mode, 0)
}

func (f furnisher) mkdir(name string, mode uint32) error {
	if err := unix.Mkdirat(f.dir, name, 0o700); err != nil {
		return err
	}
	return f.own(name, mode)
}

func (f furnisher) symlink(target, name string) error {
	if err := unix.Symlinkat(target, f.dir, name); err != nil {
		return err
	}
	return unix.Fchownat(f.dir, name, f.owner, f.owner, unix.AT_SYMLINK_NOFOLLOW)
}

func (f furnisher) write(name string, content []byte, mode uint32) error {
	fd, err := unix.Openat(f.dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), name)
	_, err = file.Write(content)
	return cmp.Or(err, file.Close(), f.own(name, mode))
}

// finish does the part of the work that goes through the overlay.
func (f furnisher) finish(spec Spec) error {
	if spec.Rootfs == "" {
		if err := f.hideHostSettings(); err != nil {
			return err
		}
	}
	points := []MountPoint{{"/proc", true}, {"/sys", true}, {"/dev/shm", true}}
	for _, point := range append(points, spec.MountPoints...) {
		if err := f.ensure(path.Clean("/"+point.Path), point.Dir); err != nil {
			return fmt.Errorf("make the mount point %s: %w; choose another path", point.Path, err)
		}
	}
	shm, err := f.resolve("/dev/shm", true)
	if err != nil {
		return err
	}
	defer closeFD(shm)
	return furnisher{shm, f.owner}.own(".", 0o1777)
}

// resolve opens a path as the guest would find it.
func (f furnisher) resolve(guestPath string, isDir bool) (int, error) {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS}
	if isDir {
		how.Flags |= unix.O_DIRECTORY
	}
	for {
		// A rename or a mount anywhere on the host makes the kernel distrust "..".
		if fd, err := unix.Openat2(f.dir, guestPath, &how); !errors.Is(err, unix.EAGAIN) {
			return fd, err
		}
	}
}

// ensure makes a directory or an empty file, and its parents, unless it exists.
func (f furnisher) ensure(guestPath string, isDir bool) error {
	fd, err := f.resolve(guestPath, isDir)
	if err == nil {
		defer closeFD(fd)
		var stat unix.Stat_t
		if err := unix.Fstat(fd, &stat); err != nil || isDir || stat.Mode&unix.S_IFMT != unix.S_IFDIR {
			return err
		}
		return unix.EISDIR
	}
	if !errors.Is(err, unix.ENOENT) {
		return err
	}
	if err := f.ensure(path.Dir(guestPath), true); err != nil {
		return err
	}
	parent := furnisher{owner: f.owner}
	if parent.dir, err = f.resolve(path.Dir(guestPath), true); err != nil {
		return err
	}
	defer closeFD(parent.dir)
	name := path.Base(guestPath)
	// All that can be here is a dangling link, such as /etc/resolv.conf in many images.
	if err := unix.Unlinkat(parent.dir, name, 0); err != nil && !errors.Is(err, unix.ENOENT) {
		return err
	}
	if isDir {
		return parent.mkdir(name, 0o755)
	}
	return parent.write(name, nil, 0o644)
}
