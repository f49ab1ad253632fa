package kernel

import (
	"errors"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func closeAtEnd(t *testing.T, fd int) { t.Cleanup(func() { check(t, unix.Close(fd)) }) }

func open(t *testing.T, path string, flags int) int {
	t.Helper()
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0o600)
	check(t, err)
	closeAtEnd(t, fd)
	return fd
}

func TestCompareOpenFilesTellsACopyFromASecondOpen(t *testing.T) {
	self := os.Getpid()
	first, second := open(t, "/dev/null", unix.O_RDONLY), open(t, "/dev/null", unix.O_RDONLY)
	copied, err := unix.FcntlInt(uintptr(first), unix.F_DUPFD_CLOEXEC, 0)
	check(t, err)
	closeAtEnd(t, copied)
	for fd, want := range map[int]bool{copied: true, second: false} {
		if order, err := CompareOpenFiles(self, first, self, fd); (order == 0) != want || err != nil {
			t.Errorf("descriptors %d and %d: %v, %v", first, fd, order, err)
		}
	}
	if order, err := CompareOpenFiles(self, first, self, 1<<30); order == 0 || !errors.Is(err, unix.EBADF) {
		t.Errorf("a closed descriptor: %v, %v", order, err)
	}
}

func TestThreadsShareWhatAChildDoesNot(t *testing.T) {
	child := exec.Command("sleep", "60")
	check(t, child.Start())
	defer func() { _, _ = child.Process.Kill(), child.Wait() }()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	other := make(chan int)
	go func() { other <- unix.Gettid() }()
	for tid, want := range map[int]bool{<-other: true, child.Process.Pid: false} {
		for _, r := range []Resource{AddressSpace, DescriptorTable, WorkingDir} {
			if order, err := CompareResource(unix.Gettid(), tid, r); order == 0 != want || err != nil {
				t.Errorf("resource %d with task %d: %v, %v", r, tid, order, err)
			}
		}
	}
}

func TestOpenPeerReachesTheMaster(t *testing.T) {
	master := open(t, "/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY)
	_, err := Ioctl(master, unix.TIOCSPTLCK, new(int32))
	check(t, err)
	peer, err := OpenPeer(master, unix.O_RDWR)
	check(t, err)
	closeAtEnd(t, peer)
	_, err = unix.Write(peer, []byte("x"))
	check(t, err)
	var got byte
	if _, err := unix.Read(master, Bytes(&got)); got != 'x' || err != nil {
		t.Errorf("the master read %q, %v", got, err)
	}
}

func TestSetThreadOwnerChangesOneThreadAndKeepsItsRights(t *testing.T) {
	const owner = 700000
	closed := t.TempDir()
	check(t, os.Chmod(closed, 0o700))
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		done <- errors.Join(SetThreadOwner(owner), os.Mkdir(closed+"/made", 0o700))
	}()
	check(t, <-done)
	var made unix.Stat_t
	check(t, unix.Stat(closed+"/made", &made))
	if made.Uid != owner || unix.Geteuid() != 0 {
		t.Errorf("the thread acted as %d, and the others act as %d", made.Uid, unix.Geteuid())
	}
}
