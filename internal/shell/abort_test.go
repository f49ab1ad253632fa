package shell_test

import (
	"slices"
	"testing"
)

func TestAbort(t *testing.T) {
	for _, source := range []string{
		`sleep 100`,
		`while :; do :; done`,
		`for i in 1 2 3; do sleep 100; done`,
		`f() { local kept=no; v=$(exec sleep 100); }; f`,
		`sleep 100 & wait`,
		`read </dev/tty`,
		`set -ex; trap '' INT; sleep 100 | sleep 100`,
		`unset PROMPT_COMMAND; kill -INT $$`,
	} {
		t.Run(source, func(t *testing.T) {
			b := start(t)
			l := b.submit("kept=yes; echo early; : >begun; " + source + "; echo late\necho late")
			b.awaitFile("begun")
			if got := l.abort(b.children); got.status != 130 || got.stdout != "early\n" {
				t.Errorf("got %+v", got)
			}
			b.submit(`set +x`).wait()
			b.prints(`echo $kept`, "yes\n")
			b.prints(`sleep 7 & [[ $(jobs %%) == *'sleep 7'* ]]`, "")
		})
	}
}

func TestAbortAfterTheEnd(t *testing.T) {
	b := start(t)
	b.check(b.Abort())
	for range 50 {
		b.prints(`echo a; echo b`, "a\nb\n")
		b.check(b.Abort())
	}
}

func TestAbortRacesWithTheStart(t *testing.T) {
	b := start(t)
	for range 10 {
		if got := b.submit(`while :; do :; done`).abort(nobody); got.status != 130 {
			t.Fatalf("got %+v", got)
		}
		b.prints(`echo next`, "next\n")
	}
}

func TestAbortCancelsAWaitingLine(t *testing.T) {
	b := start(t)
	u := b.attach()
	u.press("sh -c ': >begun; exec cat'\r")
	b.awaitFile("begun")
	program := b.children()
	if got := b.submit(`v=ran`).abort(nobody); got.status != 130 {
		t.Errorf("got %+v", got)
	}
	if !slices.Equal(b.children(), program) {
		t.Error("the user's program has ended")
	}
	u.press("\x04echo back$((1+1))\r")
	u.expect("back2")
	b.prints(`echo "$v"`, "\n")
}
