package deltafs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// mountSmallDisk returns a directory on a file system of its own that is quick to fill.
func mountSmallDisk(t *testing.T, mkfs, size string) string {
	t.Helper()
	dir := t.TempDir()
	shell(t, dir, fmt.Sprintf("PATH=$PATH:/usr/sbin; mkdir m; truncate -s %s disk; %s -q disk; mount -o loop disk m", size, mkfs))
	t.Cleanup(func() { check(t, unmount(dir+"/m")) })
	return dir + "/m"
}

// fill takes every block, and every inode that needs none.
func fill(t *testing.T, dir string) {
	t.Helper()
	f := must(os.Create(filepath.Join(dir, "filler")))
	defer f.Close()
	for end, step := int64(0), int64(64<<20); step >= 1024; {
		if unix.Fallocate(int(f.Fd()), 0, end, step) == nil {
			end += step
		} else {
			step /= 2
		}
	}
	for i := range 1000 {
		if os.Mkdir(filepath.Join(dir, fmt.Sprint("filler", i)), 0o700) != nil {
			return
		}
	}
}

func TestFullStoreLosesNothingAndCanRollBack(t *testing.T) {
	for mkfs, size := range map[string]string{"mkfs.xfs": "320M", "mkfs.ext4 -b 4096 -m 0": "64M"} {
		t.Run(mkfs, func(t *testing.T) {
			s := openTestStore(t, mountSmallDisk(t, mkfs, size), inDirectory)
			b := newBox(t, s, "mkdir d; touch d/held")
			b.write("d/held", "saved")
			saved := b.freeze("/d/held")
			b.write("d/held", "live")
			b.spares[0].wait()
			b.reaper.drain()
			b.expect("sync -f "+s.dir, "")
			fill(t, b.at("."))

			_, err := b.Freeze(Hold{Open: []string{"/d/held"}})
			if expectError(t, err, "free space"); !errors.Is(err, unix.ENOSPC) {
				t.Fatalf("%v is not ENOSPC", err)
			}
			b.expect("cat d/held; test -s filler", "live")
			b.restore(saved)
			b.expect("cat d/held; test ! -e filler", "saved")
			b.reaper.drain()
			b.run("head -c 20M /dev/zero > big")
			b.freeze()
		})
	}
}

func TestFullHostRefusesNewLayers(t *testing.T) {
	host := mountSmallDisk(t, "mkfs.ext4 -m 0", "1300M")
	b := newBox(t, openTestStore(t, host+"/store", inImage), "")
	b.write("f", "live")
	shell(t, host, fmt.Sprintf("fallocate -l %d filler", must(freeSpace(host))-hostHeadroom/2))
	if _, err := b.Freeze(Hold{}); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("Freeze returned %v", err)
	}
	check(t, os.Remove(host+"/filler"))
	b.restore(b.freeze())
	b.expect("cat f", "live")
}

func TestImageGivesSpaceBack(t *testing.T) {
	s := openTestStore(t, t.TempDir(), inImage)
	b := newBox(t, s, "")
	allocated := func() int64 {
		shell(t, s.path(volumesDir), "sync -f .")
		return must(statEntry(unix.AT_FDCWD, s.path(imageFile))).stat.Blocks * 512
	}
	b.run("head -c 32M /dev/zero > big")
	full := allocated()
	b.restore(nil)
	// XFS frees and discards in the background.
	for range 500 {
		if allocated() < full-24<<20 {
			return
		}
	}
	t.Errorf("the image still takes %d of %d bytes", allocated(), full)
}

func TestStoreOnOverlayfsAndTmpfs(t *testing.T) {
	for _, dir := range []string{mountOverlay(t), mountTmpfs(t, "size=2G"), mountTmpfs(t, "size=100M")} {
		s, err := OpenStore(dir)
		check(t, err)
		b := newBox(t, s, "mkdir d; touch d/f")
		b.write("d/f", "saved")
		saved := b.freeze("/d/f")
		b.write("d/f", "lost")
		b.restore(saved)
		b.expect("cat d/f", "saved")
		check(t, s.Close())
	}
}

func TestUnknownFormatIsRefused(t *testing.T) {
	dir := t.TempDir()
	shell(t, dir, "echo deltafs 2 image > format")
	_, err := OpenStore(dir)
	expectError(t, err, "deltafs 2", "DELTABOX_HOME")
}

func TestReopenWhileTheImageIsStillInUse(t *testing.T) {
	dir := t.TempDir()
	s := openTestStore(t, dir, inImage)
	b := newBox(t, s, "")
	b.write("f", "first")
	first := b.freeze()
	b.write("f", "second")
	second := b.freeze()
	survivor := must(os.Create(b.at("unsaved")))
	defer survivor.Close()
	check(t, s.Close())

	s = openTestStore(t, dir, inImage)
	shell(t, b.dir, "mkdir -p scratch/old/upper layers/spare layers/merge/@guest; touch layers/merge/"+unadoptedMark)
	b.Volume = must(s.Open(b.spec, second))
	b.expect("cat f; test ! -e unsaved", "second")
	b.restore(first)
	b.expect("cat f", "first")
	shell(t, b.dir, "test ! -e scratch/old -a ! -e layers/spare -a ! -e layers/merge")
}

func TestRemoveAndPrune(t *testing.T) {
	s := openTestStore(t, t.TempDir(), inDirectory)
	kept, dropped := newBox(t, s, ""), newBox(t, s, "")
	expectError(t, s.Remove(dropped.id), "is open")
	expectError(t, s.Remove(".."), "cannot name")
	_, err := s.Create(kept.spec)
	expectError(t, err, "exists")
	_, err = s.Open(kept.spec, nil)
	expectError(t, err, "already open")
	check(t, dropped.Close())
	check(t, s.Prune([]string{kept.id}))
	if left := shell(t, s.path(volumesDir), "ls"); left != kept.id {
		t.Errorf("volumes are %q, want %q", left, kept.id)
	}
}
