package e2e_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "github.com/deltabox/deltabox/api/deltabox/v1"
	"github.com/deltabox/deltabox/client"
)

func TestStreamingCommand(t *testing.T) {
	const counter = `n=0; while read -r word; do n=$((n + 1)); echo "<$word is line $n>"; done`
	for name, terminal := range map[string]*v1.TerminalSize{"pipes": nil, "terminal": {Rows: 24, Columns: 80}} {
		t.Run(name, func(t *testing.T) {
			b := newBox(t)
			empty := b.checkpoint()
			command := b.stream(client.Command{Argv: []string{"sh", "-c", counter}, Terminal: terminal})
			expectLine := func(word, number string) {
				t.Helper()
				command.say(word)
				command.expect("<" + word + " is line ")
				equal(t, "the number of line "+word, command.expect(">"), number)
			}
			expectLine("first", "1")
			saved := b.checkpoint()
			expectLine("after-the-checkpoint", "2")
			b.rollback(saved, inPlace)
			expectLine("after-the-rollback", "2")

			equal(t, "the processes ended", b.rollback(empty, automatic).Ended, 1)
			if exit := command.exit(); !exit.RolledBack || exit.Code == 0 {
				t.Errorf("the command that a rollback removed ended with %v", exit)
			}
		})
	}
}

func TestOutputIsWholeAcrossCheckpoints(t *testing.T) {
	b := newBox(t)
	command := b.stream(b.script(`i=0; until [ -e stop ]; do i=$((i + 1)); echo $i; done; echo end`))
	command.expect("1\n")
	for range 30 {
		b.checkpoint()
	}
	b.sh("touch stop")
	equal(t, "the exit", command.exit(), &v1.Exit{})
	for i, line := range strings.Fields(command.expect("end")) {
		if line != fmt.Sprint(i+2) {
			t.Fatalf("line %d of the output is %q", i+2, line)
		}
	}
}

// busyLoop keeps its count in memory, in a file and in pipes, so a checkpoint that is not of one
// instant makes them disagree.
const busyLoop = `exec 2>errors 3>>numbers
until [[ -e stop ]]; do
	((++count))
	n=$(/bin/echo $count | cat | tr -d x) || echo "status $? at $count" >&2
	((sum += n))
	echo "$n" >&3
done
echo "$count $sum" >result`

func TestCheckpointsOfABusyShell(t *testing.T) {
	b := newBox(t)
	random := rand.New(rand.NewPCG(*seed, 0))
	b.detach("bash", "-c", busyLoop)
	b.awaitFile("numbers")

	strategies := []v1.Strategy{automatic, rebuild}
	var saved []*v1.Checkpoint
	for round := 1; round <= 200; round++ {
		time.Sleep(time.Duration(random.IntN(2000)) * time.Microsecond)
		saved = append(saved, b.checkpoint())
		if round%10 == 0 {
			b.rollback(saved[len(saved)-1-random.IntN(5)], strategies[round/10%2])
		}
	}
	finishBusyLoop(b, "at the end")
	if !slices.ContainsFunc(saved, func(c *v1.Checkpoint) bool { return c.Processes != saved[0].Processes }) {
		t.Errorf("every checkpoint has %d processes, so the loop did not run between them", saved[0].Processes)
	}
	for i := range 20 {
		target, _ := pick(random, saved)
		b.rollback(target, strategies[i%2])
		finishBusyLoop(b, fmt.Sprintf("after the %s rollback to %s, of %d processes", strategyNames[strategies[i%2]], target.Id, target.Processes))
	}
}

func finishBusyLoop(b box, when string) {
	b.t.Helper()
	b.sh("touch stop")
	result := b.awaitFile("result")
	equal(b.t, "the loop's errors "+when, b.sh("cat errors"), "")
	numbers := strings.Split(b.sh("cat numbers"), "\n")
	var want []string
	for i := range numbers {
		want = append(want, fmt.Sprint(i+1))
	}
	equal(b.t, "the loop's file "+when, numbers, want)
	count := len(numbers)
	equal(b.t, "the loop's count and sum "+when, result, fmt.Sprint(count, count*(count+1)/2))
}

func TestPythonComesBack(t *testing.T) {
	b := newBox(t)
	b.detach(python, programs+"/ledger.py")
	pid := b.awaitFile("ready")
	ask := func(signal string) string {
		b.sh(`rm -f balance; kill -$1 $2`, signal, pid)
		return b.awaitFile("balance")
	}
	before := ask("USR1")
	saved := b.checkpoint()
	for _, strategy := range []v1.Strategy{inPlace, rebuild, inPlace} {
		if wrecked := ask("USR2"); wrecked == before {
			t.Fatalf("the wreck left the balance at %s", before)
		}
		b.rollback(saved, strategy)
		equal(t, "the balance, "+strategyNames[strategy], ask("USR1"), before)
	}
}
