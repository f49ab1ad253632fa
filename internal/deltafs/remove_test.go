package deltafs

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestRemovalStopsWhenItsDirectoryIsMoved(t *testing.T) {
	dir := t.TempDir()
	shell(t, dir, "mkdir -p doomed/a/b; touch doomed/z z")
	r := remover{must(openDir(unix.AT_FDCWD, dir)), []level{{left: []string{"doomed"}}}}
	defer func() { closeFD(r.dir) }()
	for len(r.levels) < 4 {
		check(t, r.step())
	}
	// Two steps up from b now lead to dir, where the remover expects doomed.
	shell(t, dir, "mv doomed/a/b doomed/b")
	expectError(t, r.step(), "moved")
	shell(t, dir, "test -e z -a -d doomed/b")
}
