package deltafs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// hostPrograms is the default base. Nothing else of the host is in the overlay.
const hostPrograms = "/usr"

// packageDatabases change whenever a package is installed, upgraded or removed.
var packageDatabases = []string{
	"var/lib/dpkg/status", "var/lib/rpm/rpmdb.sqlite", "var/lib/pacman/local", "lib/apk/db/installed",
}

// base is the host directory at the bottom of a volume's stacks.
type base struct {
	Dir         string   `json:"dir"`
	Default     bool     `json:"default"` // the guest sees it as /usr, not as /
	Watched     []string `json:"watched"`
	Fingerprint uint64   `json:"fingerprint,string"`
}

func newBase(rootfs, storeDir string) (base, error) {
	b, root := base{Dir: rootfs}, rootfs
	if rootfs == "" {
		b, root = base{Dir: hostPrograms, Default: true}, "/"
	}
	dir, err := realPath(b.Dir)
	if err != nil {
		return b, fmt.Errorf("base %s: %w; give --rootfs a directory", b.Dir, err)
	}
	b.Dir = dir
	if strings.HasPrefix(storeDir+"/", strings.TrimSuffix(dir, "/")+"/") {
		return b, fmt.Errorf("base %s contains the store %s; move DELTABOX_HOME out of it", dir, storeDir)
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return b, fmt.Errorf("base: %w; give --rootfs a directory", err)
	}
	b.Watched = []string{dir}
	for _, e := range entries {
		if e.IsDir() {
			b.Watched = append(b.Watched, filepath.Join(dir, e.Name()))
		}
	}
	for _, database := range packageDatabases {
		if path, err := realPath(filepath.Join(root, database)); err == nil {
			b.Watched = append(b.Watched, path)
		}
	}
	b.Fingerprint = b.fingerprint()
	return b, nil
}

func realPath(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(path)
}

func (b *base) fingerprint() uint64 {
	var state []byte
	for _, path := range b.Watched {
		e, _ := statEntry(unix.AT_FDCWD, path) // a missing path counts as zeros
		state = binary.LittleEndian.AppendUint64(state, e.stat.Ino)
		state = binary.LittleEndian.AppendUint64(state, uint64(e.stat.Mtim.Nano()))
	}
	sum := fnv.New64a()
	_, _ = sum.Write(state) // a hash never fails
	return sum.Sum64()
}

func (b *base) guestPath() *trail {
	if b.Default {
		return (&trail{}).child("usr")
	}
	return &trail{}
}

// BaseChanged reports whether the base's package database or top-level directories have changed
// since Create. Checkpoints do not contain the base, so they then show other files than they did.
func (v *Volume) BaseChanged() bool { return v.base.fingerprint() != v.base.Fingerprint }

// mountBase attaches the base read-only, with its owners shifted to the guest's ids.
func (v *Volume) mountBase(userNS *os.File) error {
	dir := v.base.Dir
	if userNS == nil {
		return errors.New("a volume needs a user namespace")
	}
	tree, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fmt.Errorf("base %s: %w", dir, err)
	}
	defer closeFD(tree)
	err = unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{
		Attr_set:    unix.MOUNT_ATTR_IDMAP | unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NODEV,
		Propagation: unix.MS_PRIVATE,
		Userns_fd:   uint64(userNS.Fd()),
	})
	if err != nil {
		return v.base.unusable("cannot be idmapped", err)
	}
	if _, _, err := unix.NameToHandleAt(tree, "", unix.AT_EMPTY_PATH); err != nil {
		return v.base.unusable("has no file handles", err)
	}
	if err := unix.MoveMount(tree, "", v.dirFD, baseDir, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return fmt.Errorf("attach base %s: %w", dir, err)
	}
	v.baseMounted = true
	return nil
}

func (b *base) unusable(lack string, err error) error {
	return fmt.Errorf("base %s is on a file system that %s, as with overlayfs and NFS (%w); "+
		"pass --rootfs a root file system on ext4, XFS or Btrfs", b.Dir, lack, err)
}
