package e2e_test

import (
	"encoding/json"
	"strings"
	"testing"

	v1 "github.com/deltabox/deltabox/api/deltabox/v1"
	"github.com/deltabox/deltabox/client"
)

func TestRollbackReachesEveryCheckpointFromEveryOther(t *testing.T) {
	b := newBox(t)
	type node struct {
		*v1.Checkpoint
		path string
	}
	grow := func(parent node, name string) node {
		if parent.Checkpoint != nil {
			b.rollback(parent.Checkpoint, automatic)
		}
		b.shell("path+=" + name + "; printf " + name + " >>/tmp/path")
		checkpoint := b.checkpoint()
		equal(t, "the parent of "+name, checkpoint.Parent, parent.GetId())
		return node{checkpoint, parent.path + name}
	}
	root := grow(node{}, "r")
	left := grow(root, "a")
	nodes := []node{root, left, grow(left, "b"), grow(root, "c"), grow(left, "d")}

	var ids []string
	for _, from := range nodes {
		ids = append(ids, from.Id)
		for _, to := range nodes {
			b.rollback(from.Checkpoint, automatic)
			b.rollback(to.Checkpoint, automatic)
			equal(t, "the variable and the file, coming from "+from.path, b.shell("echo $path $(</tmp/path)"), to.path+" "+to.path)
			equal(t, "the head", b.log().Head, to.Id)
		}
	}
	equal(t, "the log", b.checkpointIDs(), ids)
}

func TestLabels(t *testing.T) {
	b, other := newBox(t), newBox(t)
	const label = "before the café"
	b.sh("echo first >note")
	first := b.checkpointWith(client.CheckpointOptions{Label: label})
	equal(t, "the label", first.Label, label)
	foreign := other.checkpointWith(client.CheckpointOptions{Label: label})

	_, err := b.Checkpoint(limited(t), client.CheckpointOptions{Label: label})
	failsWith(t, "a label that is taken", err, client.ErrExists, label)
	for _, bad := range []string{"two\nlines", strings.Repeat("x", 201)} {
		_, err = b.Checkpoint(limited(t), client.CheckpointOptions{Label: bad})
		failsWith(t, "a bad label", err, client.ErrInvalid, "label")
	}
	equal(t, "the checkpoints", b.checkpointIDs(), []string{first.Id})

	for _, name := range []string{first.Id, label, b.Name() + ":" + label} {
		b.sh("echo second >note")
		response, err := b.Rollback(limited(t), name)
		must(t, err)
		equal(t, "the checkpoint named "+name, response.Checkpoint.Id, first.Id)
		equal(t, "the file", b.sh("cat note"), "first")
	}

	b.sh("echo second >note")
	for _, name := range []string{foreign.Id, other.Name() + ":" + label} {
		if _, err := b.Rollback(limited(t), name); err == nil {
			t.Errorf("%s rolled back to %s, which is of another sandbox", b.Name(), name)
		}
	}
	diff, err := b.daemon.Diff(limited(t), b.Name()+":"+label, "", false)
	must(t, err)
	equal(t, "the changes since the label", diff.Files, []*v1.FileChange{{Path: workDir + "/note", Change: v1.Change_CHANGE_MODIFIED}})
}

func TestRecordsOutlastTheDaemon(t *testing.T) {
	b := ownDaemon(t).newBox(t, client.CreateOptions{})
	root := b.checkpoint()

	failing := client.Command{Argv: []string{"sh", "-c", "exit 3"}, Dir: "/var", Env: []string{"A=b"}, User: "1000"}
	b.try(failing)
	_, err := b.Shell(limited(t), client.Line{Source: "(exit 4)"})
	must(t, err)
	b.output(client.Command{Argv: []string{"true"}, Dir: workDir})
	b.detach("sleep", "1000")
	const metadata = "{ \"z\": 1.50,\n\t\"a\": [\"<\\u00e9é>\", 12345678901234567890123] }"
	child := b.checkpointWith(client.CheckpointOptions{Metadata: json.RawMessage(metadata)})

	_, err = b.Checkpoint(limited(t), client.CheckpointOptions{Metadata: json.RawMessage("{")})
	failsWith(t, "metadata that is not JSON", err, client.ErrInvalid, "json")

	// What ran on an abandoned branch is no part of the next checkpoint's history.
	b.sh("true")
	b.rollback(root, automatic)
	b.output(client.Command{Argv: []string{"echo", "sibling"}, Dir: workDir})
	sibling := b.checkpoint()

	check := func(when string, child, sibling *v1.Checkpoint) {
		equal(t, "the metadata "+when, child.MetadataJson, metadata)
		equal(t, "the parents "+when, []string{child.Parent, sibling.Parent}, []string{root.Id, root.Id})
		equal(t, "the commands "+when, child.Commands, []*v1.Command{
			{Argv: failing.Argv, Dir: failing.Dir, Env: failing.Env, User: failing.User, ExitCode: new(int32(3))},
			{Line: "(exit 4)", ExitCode: new(int32(4))},
			{Argv: []string{"true"}, Dir: workDir, ExitCode: new(int32(0))},
			{Argv: []string{"sleep", "1000"}, Dir: workDir},
		})
		equal(t, "the sibling's commands "+when, sibling.Commands, []*v1.Command{
			{Argv: []string{"echo", "sibling"}, Dir: workDir, ExitCode: new(int32(0))},
		})
	}
	check("as returned", child, sibling)
	b.daemon.restart(t)
	logged := b.log().Checkpoints
	if len(logged) < 3 {
		t.Fatalf("the log after a restart is %v", logged)
	}
	check("after a restart", logged[1], logged[2])
}

func TestNoNewLayerWhenNothingChanged(t *testing.T) {
	b := newBox(t)
	b.sh("echo one >note")
	first := b.checkpoint()
	equal(t, "a new layer after a write", first.Cost.GetNewLayer(), true)
	equal(t, "a new layer after nothing", b.checkpoint().Cost.GetNewLayer(), false)
	b.sh("cat note; ls /usr/bin")
	equal(t, "a new layer after reads", b.checkpoint().Cost.GetNewLayer(), false)
	equal(t, "a switch back to the same files", b.rollback(first, automatic).SwitchedLayers, false)

	b.sh("echo two >note")
	equal(t, "a switch back from a write", b.rollback(first, automatic).SwitchedLayers, true)
	equal(t, "a new layer after a rollback", b.checkpoint().Cost.GetNewLayer(), false)
	b.sh("chmod 600 note")
	equal(t, "a new layer after a chmod", b.checkpoint().Cost.GetNewLayer(), true)
}
