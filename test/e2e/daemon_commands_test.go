package e2e_test

import (
	"io"
	"strings"
	"testing"
	"time"

	v1 "github.com/deltabox/deltabox/api/deltabox/v1"
	"github.com/deltabox/deltabox/client"
)

var smallTerminal = &v1.TerminalSize{Rows: 24, Columns: 80}

func (b box) startLine(source string) *conversation {
	b.t.Helper()
	return converse(b.t, func(_ io.Reader, screen io.Writer) (*client.Running, error) {
		return b.StartShell(limited(b.t), client.Line{Source: b.guard() + source, Stdout: screen, Stderr: screen})
	})
}

func TestProgramOutlivesItsTerminalDescriptors(t *testing.T) {
	b := newBox(t)
	command := b.script("exec </dev/null >/dev/null 2>&1; sleep 0.1; echo back >/dev/tty")
	command.Terminal = smallTerminal
	equal(t, "what a program wrote to a terminal that it had closed", b.output(command), "back")

	b.shell("stage=saved")
	before := b.checkpoint()
	line := b.startLine(`exec sh -c 'sleep 0.1; echo replaced; until [ -e /tmp/go ]; do sleep 0.01; done; sleep 0.1; echo whole >/tmp/result; exit 3'`)
	line.expect("replaced")
	during := b.checkpoint()
	b.sh("touch go")
	equal(t, "the status of a line that replaced the shell", line.exit().Code, 3)
	b.rollback(during, automatic)
	b.sh("touch go")
	equal(t, "the file of that program, brought back", b.awaitFile("result"), "whole")
	b.rollback(before, automatic)
	equal(t, "the variable", b.shell("echo $stage"), "saved")
}

func TestTerminalInputEndsMidLine(t *testing.T) {
	command := client.Command{Argv: []string{"wc", "-c"}, Terminal: smallTerminal, Stdin: strings.NewReader("abc")}
	equal(t, "the echo and the count", newBox(t).output(command), "abc3")
}

func TestEndedInputStaysEndedOverARollback(t *testing.T) {
	b := newBox(t)
	command := b.stream(b.script("echo reading; cat; echo ended; until [ -e go ]; do :; done"))
	command.expect("reading")
	saved := b.checkpoint()
	must(t, command.keys.Close())
	command.expect("ended")
	b.rollback(saved, automatic)
	b.sh("touch go")
	equal(t, "the exit", command.exit(), &v1.Exit{})
}

func TestShellWithNoRoomForDescriptorsIsReplaced(t *testing.T) {
	b := newBox(t)
	b.shell("ulimit -n 64")
	_, err := b.Shell(limited(t), client.Line{Source: "true"})
	failsWith(t, "the next line", err, client.ErrExhausted, "ulimit")
	equal(t, "the line after that", b.shell("echo ran"), "ran")
}

func TestCheckpointInTheMiddleOfALine(t *testing.T) {
	d := ownDaemon(t)
	b := d.newBox(t, client.CreateOptions{})
	line := b.startLine("stage=middle; echo waiting; until [[ -e /tmp/go ]]; do :; done; stage=end")
	line.expect("waiting")
	saved := b.checkpoint()
	b.sh("touch go")
	equal(t, "the exit", line.exit(), &v1.Exit{})

	for _, strategy := range []v1.Strategy{inPlace, rebuild} {
		mentions(t, strings.Join(b.rollback(saved, strategy).Warnings, "\n"), "middle of", "Ctrl-C")
		exit, err := b.Shell(limited(t), client.Line{Source: "stage=early", Timeout: 20 * time.Millisecond})
		must(t, err)
		mentions(t, exit.Note, "never started")
		b.sh("touch go")
		equal(t, "the variable", b.shell("echo $stage"), "end")
	}

	b.rollback(saved, automatic)
	d.restart(t)
	b, heard := b.listening()
	terminal := b.attach()
	mentions(t, heard(), "middle of", "Ctrl-C")
	_, err := terminal.keys.WriteString("\x03")
	must(t, err)
	equal(t, "the variable after Ctrl-C", b.shell("echo $stage"), "middle")
}

func TestRevivedCommandKeepsItsTimeout(t *testing.T) {
	b := newBox(t)
	command := b.stream(client.Command{Argv: []string{"sleep", "1000"}, Timeout: time.Second})
	saved := b.checkpoint()
	if saved.Processes == 0 {
		t.Skip("the command timed out before the checkpoint")
	}
	b.killAll()
	command.exit()
	equal(t, "the processes rebuilt", b.rollback(saved, automatic).Rebuilt, 1)
	eventually(t, "the command to time out", func() (any, bool) {
		left := b.processes()
		return describe(left), len(left) == 0
	})
}
