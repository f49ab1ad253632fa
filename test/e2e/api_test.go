package e2e_test

import (
	"encoding/json"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/deltabox/deltabox/client"
	"github.com/deltabox/deltabox/internal/home"
)

type curlReply struct {
	Checkpoint    struct{ ID, Label string }
	Stdout        []byte
	Exit          struct{ Code int }
	Code, Message string
}

func TestJSONWithCurl(t *testing.T) {
	d := sharedDaemon(t)
	call := func(method, body string) (reply curlReply) {
		t.Helper()
		output, err := exec.CommandContext(limited(t), "curl", "-q", "-sS", "--noproxy", "*", "--unix-socket", filepath.Join(d.home, home.Socket),
			"-H", "Content-Type: application/json", "-d", body, "http://deltabox/deltabox.v1.DeltaBoxService/"+method).CombinedOutput()
		if err != nil || json.Unmarshal(output, &reply) != nil {
			t.Fatalf("%s %s: %v: %s", method, body, err, output)
		}
		return reply
	}
	succeed := func(method, body string) curlReply {
		t.Helper()
		reply := call(method, body)
		equal(t, "the error of "+method, reply.Code+reply.Message, "")
		return reply
	}
	succeed("Create", `{"name": "web"}`)
	t.Cleanup(func() { succeed("Remove", `{"sandbox": "web"}`) })
	succeed("Run", `{"shell": {"sandbox": "web", "line": "count=1"}}`)
	saved := succeed("Checkpoint", `{"sandbox": "web", "label": "one"}`).Checkpoint
	equal(t, "the label", saved.Label, "one")
	succeed("Run", `{"shell": {"sandbox": "web", "line": "count=2"}}`)
	equal(t, "the checkpoint rolled back to", succeed("Rollback", `{"sandbox": "web", "checkpoint": "one"}`).Checkpoint, saved)
	equal(t, "the variable", string(succeed("Run", `{"shell": {"sandbox": "web", "line": "echo $count"}}`).Stdout), "1\n")

	ran := succeed("Run", `{"exec": {"sandbox": "web", "argv": ["sh", "-c", "tr a-z A-Z; exit 3"]}, "stdin": "aGVsbG8="}`)
	equal(t, "the output", string(ran.Stdout), "HELLO")
	equal(t, "the exit code", ran.Exit.Code, 3)
	equal(t, "an unknown sandbox", call("Log", `{"sandbox": "nowhere"}`).Code, "not_found")
	equal(t, "a request with no command", call("Run", `{}`).Code, "invalid_argument")
}

func TestUnknownNames(t *testing.T) {
	b := newBox(t)
	b.shell("kept=variable")
	saved := b.checkpoint()
	ctx, unknown := limited(t), b.daemon.Sandbox("nowhere")
	errorOf := func(_ any, err error) error { return err }
	for what, err := range map[string]error{
		"exec":                  errorOf(unknown.Exec(ctx, client.Command{Argv: []string{"true"}})),
		"detach":                errorOf(unknown.Detach(ctx, client.Command{Argv: []string{"true"}})),
		"shell":                 errorOf(unknown.Shell(ctx, client.Line{Source: "true"})),
		"processes":             errorOf(unknown.Processes(ctx)),
		"checkpoint":            errorOf(unknown.Checkpoint(ctx, client.CheckpointOptions{})),
		"rollback":              errorOf(unknown.Rollback(ctx, saved.Id)),
		"log":                   errorOf(unknown.Log(ctx)),
		"diff":                  errorOf(unknown.Diff(ctx, false)),
		"copy in":               unknown.CopyIn(ctx, "testdata/ledger.py", workDir),
		"copy out":              unknown.CopyOut(ctx, "/etc/hostname", t.TempDir()),
		"remove":                unknown.Remove(ctx),
		"rollback to a label":   errorOf(b.Rollback(ctx, "nowhere")),
		"rollback to BOX:LABEL": errorOf(b.Rollback(ctx, b.Name()+":nowhere")),
		"diff with BOX:LABEL":   errorOf(b.daemon.Diff(ctx, saved.Id, b.Name()+":nowhere", false)),
		"copy out a path":       b.CopyOut(ctx, "/nowhere", t.TempDir()),
	} {
		t.Run(what, func(t *testing.T) { failsWith(t, what, err, client.ErrNotFound, "nowhere") })
	}
	failsWith(t, "a name that is taken", errorOf(b.daemon.Create(ctx, client.CreateOptions{Name: b.Name()})), client.ErrExists, b.Name())
	failsWith(t, "a name with a space", errorOf(b.daemon.Create(ctx, client.CreateOptions{Name: "two words"})), client.ErrInvalid, "name")
	_, _, exit := b.try(client.Command{Argv: []string{"nowhere"}})
	equal(t, "the exit code of an unknown program", exit.Code, 127)

	equal(t, "the variable", b.shell("echo $kept"), "variable")
	equal(t, "the checkpoints", b.checkpointIDs(), []string{saved.Id})
}
