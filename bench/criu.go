package bench

import (
	"context"
	_ "embed"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

//go:embed criu_init.py
var criuInitSource string

const criuRemedy = "run scripts/bench, which sets up a CRIU that works, or give --criu PATH"

// criuAlone restores memory and no files. Its images are on tmpfs, and ending the old process is
// left out of its time.
type criuAlone struct {
	init *conversation
}

func startCRIU(ctx context.Context, undo *undoList, s setting) (system, *conversation, error) {
	criu, err := exec.LookPath(s.options.CRIU)
	if err == nil {
		criu, err = filepath.Abs(criu)
	}
	if err != nil {
		return nil, nil, err
	}
	if err := copyTree(ctx, s.repo.dir, filepath.Join(s.dir, "repo")); err != nil {
		return nil, nil, err
	}
	// A restored process opens named pipes again, so the conversation outlives it.
	var pipes [2]*os.File
	for i, name := range []string{"requests", "replies"} {
		path := filepath.Join(s.dir, name)
		if err := syscall.Mkfifo(path, 0o600); err != nil {
			return nil, nil, err
		}
		if pipes[i], err = os.OpenFile(path, os.O_RDWR, 0); err != nil {
			return nil, nil, err
		}
		undo.add(pipes[i].Close)
	}
	argv := append([]string{python, "-I", "-c", criuInitSource, criu, s.dir}, workloadArgv(s.memoryMB)...)
	init, err := converseOnHost(undo, argv, "/", syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNET,
		// Unlike Cloneflags, this also makes every mount private.
		Unshareflags: syscall.CLONE_NEWNS,
	})
	if err != nil {
		return nil, nil, err
	}
	_, err = init.ask(ctx, request{Action: "ready"})
	return criuAlone{init}, newConversation(pipes[0], pipes[1]), err
}

func (c criuAlone) checkpoint(ctx context.Context) (time.Duration, error) {
	return c.do(ctx, "dump")
}

func (c criuAlone) rollback(ctx context.Context) (time.Duration, error) {
	if _, err := c.do(ctx, "kill"); err != nil {
		return 0, err
	}
	return c.do(ctx, "restore")
}

func (c criuAlone) do(ctx context.Context, action string) (time.Duration, error) {
	answer, err := c.init.ask(ctx, request{Action: action})
	return answer.Took, err
}

func (criuAlone) restored(d digest) digest { return digest{Memory: d.Memory} }

// criuWithCopy adds `cp -a` of the repository each way. Deleting old trees is left out of its time.
type criuWithCopy struct {
	criuAlone
	live, saved string
}

func startCRIUWithCopy(ctx context.Context, undo *undoList, s setting) (system, *conversation, error) {
	criu, workload, err := startCRIU(ctx, undo, s)
	if err != nil {
		return nil, nil, err
	}
	return criuWithCopy{criu.(criuAlone), filepath.Join(s.dir, "repo"), filepath.Join(s.dir, "saved")}, workload, nil
}

func (c criuWithCopy) checkpoint(ctx context.Context) (time.Duration, error) {
	dump, err := c.criuAlone.checkpoint(ctx)
	if err != nil {
		return 0, err
	}
	copying, err := replaceTree(ctx, c.live, c.saved)
	return dump + copying, err
}

func (c criuWithCopy) rollback(ctx context.Context) (time.Duration, error) {
	copying, err := replaceTree(ctx, c.saved, c.live)
	if err != nil {
		return 0, err
	}
	restore, err := c.criuAlone.rollback(ctx)
	return copying + restore, err
}

func (criuWithCopy) restored(d digest) digest { return d }

func replaceTree(ctx context.Context, from, to string) (time.Duration, error) {
	if err := os.RemoveAll(to); err != nil {
		return 0, err
	}
	return timed(func() error { return copyTree(ctx, from, to) })
}
