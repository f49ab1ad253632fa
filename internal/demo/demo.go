// Package demo wrecks a running program and its files, and brings them back.
package demo

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/deltabox/deltabox/client"
)

//go:embed bank.py
var bankSource string

const (
	python      = "/usr/bin/python3"
	bankProgram = "/bank/bank.py"
	// commandLimit turns a bank that never answers into an error.
	commandLimit = 30 * time.Second
)

// Report holds the demo's timings, each from request to return.
type Report struct {
	FirstCheckpointMs float64 `json:"first_checkpoint_ms"`
	CheckpointMs      float64 `json:"checkpoint_ms"`
	// RollbackMs is with the process alive, and RollbackAfterKillMs with it dead.
	RollbackMs          float64 `json:"rollback_ms"`
	RollbackAfterKillMs float64 `json:"rollback_after_kill_ms"`
	// State is what the audit found at the checkpoint, and again after each rollback.
	State string `json:"state"`
}

// Run tells the story on out. It leaves no sandbox, and no daemon unless it found one.
func Run(ctx context.Context, options client.Options, out io.Writer) (report *Report, err error) {
	if _, err := os.Stat(python); err != nil {
		return nil, fmt.Errorf("the demo needs %s; run `apt-get install python3`", python)
	}
	lasting := context.WithoutCancel(ctx)
	daemon, err := client.Connect(lasting, options)
	if err != nil {
		return nil, err
	}
	defer daemon.Close()
	if daemon.StartedDaemon() {
		defer func() { err = cmp.Or(err, stopIfUnused(lasting, daemon)) }()
	}
	box, err := daemon.Create(ctx, client.CreateOptions{})
	if err != nil {
		return nil, err
	}
	defer func() { err = cmp.Or(err, box.Remove(lasting)) }()
	return (&story{box: box, out: out}).tell(ctx)
}

// stopIfUnused spares a daemon that someone else has begun to use meanwhile.
func stopIfUnused(ctx context.Context, daemon *client.Client) error {
	boxes, err := daemon.List(ctx)
	if err != nil {
		return err
	}
	for _, box := range boxes {
		if box.Running {
			return nil
		}
	}
	_, err = daemon.Shutdown(ctx, false)
	return err
}

type story struct {
	box    *client.Sandbox
	out    io.Writer
	pid    string
	report Report
}

func (s *story) tell(ctx context.Context) (*Report, error) {
	for _, chapter := range []func(context.Context) error{s.open, s.save, s.rob, s.destroy} {
		if err := chapter(ctx); err != nil {
			return nil, err
		}
	}
	fmt.Fprintln(s.out, "\nBoth times the process, its memory and its files came back exactly.")
	return &s.report, nil
}

func (s *story) open(ctx context.Context) error {
	fmt.Fprintln(s.out, "1. Start a bank in a sandbox: a Python with 64 MB and random balances in memory.")
	install := client.Command{Argv: []string{"sh", "-c", `mkdir /bank && cat >"$0"`, bankProgram}, Stdin: strings.NewReader(bankSource)}
	if _, err := s.exec(ctx, install); err != nil {
		return err
	}
	pid, err := s.box.Detach(ctx, bank("serve"))
	if err != nil {
		return err
	}
	s.pid = strconv.Itoa(pid)
	if _, err := s.exec(ctx, bank("wait")); err != nil {
		return err
	}
	if s.report.FirstCheckpointMs, err = s.checkpoint(ctx, "first"); err != nil {
		return err
	}
	fmt.Fprintf(s.out, "   checkpoint  %.1f ms: the first one saves everything\n", s.report.FirstCheckpointMs)
	return nil
}

func (s *story) save(ctx context.Context) (err error) {
	fmt.Fprintln(s.out, "\n2. Audit it, and checkpoint again.")
	if s.report.State, err = s.audit(ctx); err != nil {
		return err
	}
	if s.report.CheckpointMs, err = s.checkpoint(ctx, "good"); err != nil {
		return err
	}
	fmt.Fprintf(s.out, "   checkpoint  %.1f ms: only what changed\n", s.report.CheckpointMs)
	return nil
}

func (s *story) rob(ctx context.Context) (err error) {
	fmt.Fprintln(s.out, "\n3. Zero its memory and delete its files.")
	s.report.RollbackMs, err = s.wreckAndRestore(ctx, "rob")
	return err
}

func (s *story) destroy(ctx context.Context) (err error) {
	fmt.Fprintln(s.out, "\n4. Kill it with SIGKILL and delete its files.")
	s.report.RollbackAfterKillMs, err = s.wreckAndRestore(ctx, "kill")
	return err
}

// wreckAndRestore returns how long the rollback took, having checked that it was needed and exact.
func (s *story) wreckAndRestore(ctx context.Context, attack string) (float64, error) {
	for _, command := range []client.Command{bank(attack, s.pid), {Argv: []string{"rm", "-r", "/bank/statements"}}} {
		if _, err := s.exec(ctx, command); err != nil {
			return 0, err
		}
	}
	state, err := s.audit(ctx)
	if err != nil {
		return 0, err
	}
	if state == s.report.State {
		return 0, errors.New("the bank was not wrecked")
	}

	start := time.Now()
	done, err := s.box.Rollback(ctx, "good")
	if err != nil {
		return 0, err
	}
	elapsed := millisecondsSince(start)
	how := "patched in place"
	if done.Rebuilt > 0 {
		how = "rebuilt from saved pages"
	}
	fmt.Fprintf(s.out, "   rollback    %.1f ms: the process was %s\n", elapsed, how)

	if state, err = s.audit(ctx); err == nil && state != s.report.State {
		err = fmt.Errorf("the rollback gave %q instead of %q", state, s.report.State)
	}
	return elapsed, err
}

func (s *story) checkpoint(ctx context.Context, label string) (float64, error) {
	start := time.Now()
	_, err := s.box.Checkpoint(ctx, client.CheckpointOptions{Label: label})
	return millisecondsSince(start), err
}

func (s *story) audit(ctx context.Context) (string, error) {
	state, err := s.exec(ctx, bank("audit", s.pid))
	if err == nil {
		fmt.Fprintf(s.out, "   audit       %s\n", state)
	}
	return state, err
}

// exec returns the output of a command that must succeed.
func (s *story) exec(ctx context.Context, command client.Command) (string, error) {
	var output strings.Builder
	command.Stdout, command.Stderr, command.Timeout = &output, &output, commandLimit
	exit, err := s.box.Exec(ctx, command)
	if err != nil {
		return "", err
	}
	text := strings.TrimSpace(output.String())
	if exit.Code != 0 {
		return "", fmt.Errorf("%s exited with status %d: %s", strings.Join(command.Argv, " "), exit.Code, cmp.Or(exit.Note, text))
	}
	return text, nil
}

func bank(args ...string) client.Command {
	return client.Command{Argv: append([]string{python, bankProgram}, args...)}
}

func millisecondsSince(start time.Time) float64 {
	return float64(time.Since(start).Microseconds()) / 1000
}
