package procfs

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestLinksAndCommandKeepAwkwardNames(t *testing.T) {
	for _, name := range awkwardNames {
		c := newChild(t, name, name, "", "last")
		c.cmd.Dir = c.cmd.Path + name
		check(t, os.Mkdir(c.cmd.Dir, 0o700))
		c.start(t)
		expect(t, "exe", must(c.Link("exe")), c.cmd.Path)
		expect(t, "cwd", must(c.Link("cwd")), c.cmd.Dir)
		expect(t, "the command", must(c.Command()), c.cmd.Path+" "+name+"  last")
	}
}

func TestLongEntries(t *testing.T) {
	long := strings.Repeat("0123456789", 10_000)
	c := newChild(t, "long", long).start(t)
	if got := must(c.Read("cmdline")); got != c.cmd.Path+"\x00"+long+"\x00" {
		t.Errorf("cmdline has %d bytes", len(got))
	}
	expect(t, "the command", must(c.Command()), (c.cmd.Path + " " + long)[:1024])
}

func TestDescriptorsAreListedInOrder(t *testing.T) {
	file := must(os.Create(filepath.Join(t.TempDir(), "file")))
	defer file.Close()
	c := newChild(t, "many")
	// More than one read of the directory returns, with gaps.
	c.cmd.ExtraFiles = make([]*os.File, 900)
	var want []int
	for i := 0; i < len(c.cmd.ExtraFiles); i += 2 {
		c.cmd.ExtraFiles[i], want = file, append(want, 3+i)
	}
	path := must(filepath.EvalSymlinks(file.Name()))
	c.start(t).stop(t)
	// The child's runtime opens some of its own.
	got := slices.DeleteFunc(must(c.Descriptors()), func(fd int) bool { return must(c.Link(fmt.Sprint("fd/", fd))) != path })
	if !slices.Equal(got, want) {
		t.Errorf("descriptors are %v, want %v", got, want)
	}
}

func TestThreadsAndChildren(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	first, second := newChild(t, "first").start(t), newChild(t, "second").start(t)
	if got := must(Process(os.Getpid()).Children(unix.Gettid())); !slices.Equal(got, []int{first.pid(), second.pid()}) {
		t.Errorf("children are %v, want %d and %d", got, first.pid(), second.pid())
	}
	first.stop(t)
	expect(t, "the number of grandchildren", len(must(first.Children(first.pid()))), 0)
	threads := must(first.Threads())
	if len(threads) < 2 || threads[0] != first.pid() {
		t.Fatalf("the threads of %d are %v", first.pid(), threads)
	}
	for _, tid := range threads {
		status := must(first.Status(tid))
		expect(t, "Tid", int(status.Tid), tid)
		expect(t, "Threads", status.Threads, len(threads))
		expect(t, "State", status.State, 'T')
	}
}

func TestWrite(t *testing.T) {
	c := newChild(t, "written").start(t)
	check(t, c.Write("oom_score_adj", "777"))
	expect(t, "oom_score_adj", must(c.Read("oom_score_adj")), "777\n")
	if err := c.Write("oom_score_adj", "no number"); err == nil || Gone(err) || !strings.Contains(err.Error(), c.Path("oom_score_adj")) {
		t.Errorf("a bad value gave %v", err)
	}
}

func TestEveryReaderReportsAProcessThatIsGone(t *testing.T) {
	c := newChild(t, "gone").start(t)
	_, _ = c.cmd.Process.Kill(), c.cmd.Wait()
	second := func(_ any, err error) error { return err }
	for name, err := range map[string]error{
		"Stat": second(c.Stat()), "Status": second(c.Status(c.pid())), "Maps": second(c.Maps()), "Smaps": second(c.Smaps()),
		"Link": second(c.Link("cwd")), "Threads": second(c.Threads()), "Descriptors": second(c.Descriptors()),
		"Children": second(c.Children(c.pid())), "Command": second(c.Command()), "LockLimit": second(c.LockLimit()),
		"DescriptorInfo": second(c.DescriptorInfo(0)),
	} {
		if !Gone(err) {
			t.Errorf("%s returned %v", name, err)
		}
	}
}
