package shell_test

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/deltabox/deltabox/internal/procfs"
	"github.com/deltabox/deltabox/internal/shell"
)

// step is a line and its result. The patterns must match the whole output.
type step struct {
	source         string
	status         int
	stdout, stderr string
}

var scripts = map[string][]step{
	"state lasts": {
		{source: `mkdir d; cd d; v=1; declare -A m=([k]=2); f() { echo 3; }; alias a='echo 4'; shopt -s nullglob; set -- 5`},
		{source: `echo ${PWD##*/} $v ${m[k]} $1 none*; f; a`, stdout: "d 1 2 5\n3\n4\n"},
	},
	"streams":     {{source: `echo out; echo err >&2; [[ -t 0 || -t 1 || -t 2 ]]`, status: 1, stdout: "out\n", stderr: "err\n"}},
	"last status": {{source: `(exit 7)`, status: 7}, {source: `echo $?`, stdout: "7\n"}, {source: `exit 9`, status: 9}, {source: `echo $?`, stdout: "9\n"}},
	"no command":  {{source: `false`, status: 1}, {source: ``}, {source: `false`, status: 1}, {source: " # note\n"}},
	"heredoc":     {{source: "v=x; cat <<END\n$v\n\ty\nEND", stdout: "x\n\ty\n"}, {source: "shopt -s extglob\ncat <<<@(a)$((1<<2))", stdout: `@\(a\)4\n`}},
	"open heredoc": {
		{source: "cat <<END\nx", status: 2, stderr: ".*here-document.*"},
		{source: "cat <<A <<-'B'\nA\n B", status: 2, stderr: ".*here-document.*"},
		{source: "a=(;)\nkept=no\ncat <<END", status: 2, stderr: ".*syntax error.*"},
		{source: "echo '<<END $(' # <<END", stdout: `<<END \$\(\n`},
	},
	"syntax errors": {
		{source: `if then`, status: 2, stderr: ".*syntax error.*"},
		{source: `echo "a`, status: 2, stderr: ".*unexpected EOF.*"},
		{source: `echo 'a`, status: 2, stderr: ".*unexpected EOF.*"},
		{source: `echo $(a`, status: 2, stderr: ".*unexpected EOF.*"},
		{source: `cat <(a "$(b)"`, status: 2, stderr: ".*unexpected EOF.*"},
		{source: `echo ${a`, status: 2, stderr: ".*unexpected EOF.*"},
		{source: `{ echo`, status: 2, stderr: ".*syntax error.*"},
		{source: `[[ a b ]]`, status: 2, stderr: ".*conditional.*"},
	},
	"exit": {
		{source: "exit 5; echo no\necho no", status: 5},
		{source: `false; exit`, status: 1},
		{source: `exit 0; echo no`},
		{source: `exit -1`, status: 255},
		{source: `exit x`, status: 2, stderr: ".*numeric argument required\n"},
		{source: `f() { local kept=no; while :; do exit 6; done; echo no; }; f >/dev/null; echo no`, status: 6},
		{source: `echo 'exit 7; echo no' >file; . ./file; echo no`, status: 7},
		{source: `(exit 8; echo no); echo $? $(exit 3; echo no) $?; (false; exit); echo $?`, stdout: "8 3\n1\n"},
		{source: `trap 'echo no' INT; exit 4; echo no`, status: 4},
		{source: `echo "${FUNCNAME-top}"; sleep 100 & jobs`, stdout: "top\n.*sleep 100 &\n"},
	},
	"errexit": {
		{source: `set -e; false || echo a; if false; then :; fi; (exit 3); echo no`, status: 3, stdout: "a\n"},
		{source: `f() { false; echo no; }; f; echo no`, status: 1},
		{source: `echo $?; false && :`, status: 1, stdout: "1\n"},
		{source: `(false; echo no); echo no`, status: 1},
		{source: `true | false; echo no`, status: 1},
		{source: `if then`, status: 2, stderr: ".*syntax error.*"},
		{source: `set -u; echo $missing; echo no`, status: 1, stderr: ".*unbound variable\n"},
		{source: `echo ${missing?}; echo no`, status: 1, stderr: ".*missing.*"},
		{source: `set +e; false; echo yes`, stdout: "yes\n"},
		{source: `sleep 100 & jobs`, stdout: ".*sleep 100 &\n"},
	},
	"nounset": {{source: `set -u; echo $missing; echo no`, status: 1, stderr: ".*unbound variable\n"}},
	"xtrace": {
		{source: `set -x`},
		{source: `echo a; false`, status: 1, stdout: "a\n", stderr: `\++ echo a\n\++ false\n`},
		{source: `exit 3`, status: 3, stderr: `\++ exit 3\n`},
		{source: `set +x`, stderr: `\++ set \+x\n`},
	},
	"verbose":   {{source: `set -v`}, {source: `set +v`, stderr: "set \\+v\n"}},
	"allexport": {{source: `set -a`}, {source: `env | grep -c ^__deltabox`, status: 1, stdout: "0\n"}},
	"editing":   {{source: `set -o vi`}, {source: `[[ -o vi ]]`}, {source: `set +o vi`}},
	"posix":     {{source: `set -o posix`}, {source: `exit 3; echo no`, status: 3}, {source: `(exit 4)`, status: 4}, {source: `if then`, status: 2, stderr: ".*syntax error.*"}},
	"stdin":     {{source: `cat; read v`, status: 1}},
	"exec": {
		{source: `exec >file 2>&1 <&-; echo a`},
		{source: `exec 3<file`},
		{source: `cat <&3`, stdout: "a\n"},
	},
	"return and break": {
		{source: `return 2; exit 2`, status: 2, stderr: "(.*can only `return'.*)?"},
		{source: `break; continue; echo on`, stdout: "on\n", stderr: ".*only meaningful.*"},
	},
	"bash drops the line": {{source: `kill -INT $$; echo no`, status: 130}},
	"text": {
		{source: `echo "a!b !!"`, stdout: "a!b !!\n"},
		{source: "printf %s '\t\x01\x03\x04\x1b\x7f\r é\\n%s'", stdout: "\t\x01\x03\x04\x1b\x7f\r é\\\\n%s"},
		{source: "printf %s '\xff\xc3' | od -An -tx1", stdout: " ff c3\n"},
		{source: "echo a\x00b", status: 2, stderr: ".*NUL.*"},
	},
	"variables": {
		{source: `PS1=x PS2=y PROMPT_COMMAND='prompts=ran' IFS=1 PATH=/missing`},
		{source: `:`},
		{source: `echo "$PS1 $IFS $PATH $prompts"`, stdout: "x 1 /missing ran\n"},
		{source: `unset PROMPT_COMMAND PS1 IFS; exit 3`, status: 3},
		{source: `PROMPT_COMMAND=(: :)`},
		{source: `PROMPT_COMMAND="false; $PROMPT_COMMAND; false"; set -e`},
	},
	"names":  {{source: `read() { :; }; printf() { :; }; eval() { :; }; alias builtin=false; trap - ERR URG EXIT PIPE`}, {source: `set -e; false`, status: 1}},
	"bashrc": {{source: `. ./bashrc`}, {source: `echo $PS1; hello`, stdout: "rc\nhi\n"}, {source: `. ./activate`}, {source: `deactivate; echo $PS1`, stdout: "rc\n"}},
	"stty":   {{source: `stty raw -echo </dev/tty`}, {source: `stty sane olcuc tostop intr undef </dev/tty`}, {source: `exit 3`, status: 3}},
	"jobs": {
		{source: `sleep 1000 &`},
		{source: `jobs`, stdout: `\[1\]\+ +Running +sleep 1000 &\n`},
		{source: `kill %1; wait $! 2>/dev/null`, status: 143},
	},
	"pipe status": {{source: `false | (exit 3) | true; echo "${PIPESTATUS[@]}"`, stdout: "1 3 0\n"}},
	"descriptors": {{source: `ls /proc/self/fd | grep -c '^24[0-9]$'`, status: 1, stdout: "0\n"}},
}

const bashrc = `cat >bashrc <<'END'
case $- in *i*) ;; *) return ;; esac
PS1=rc HISTCONTROL=ignoreboth
export PROMPT_COMMAND="history -a; $PROMPT_COMMAND"
shopt -s histappend checkwinsize
bind 'set completion-ignore-case on'
alias hello='echo hi'
END
cat >activate <<'END'
deactivate() { PS1=$old; hash -r; unset -f deactivate; }
old=$PS1 PS1="(venv) $PS1"
export PS1
END`

func TestFinishedCommandsAreNotJobs(t *testing.T) {
	b := start(t)
	if b.submit(`__deltabox_is_modern`).wait().status != 0 {
		t.Skip("needs bash 5.1")
	}
	b.prints(`cat /dev/null; jobs`, "")
	b.prints(`cat /dev/null; sleep 1000 & cat /dev/null; jobs | wc -l; kill %1; wait $! 2>/dev/null; echo $?`, "1\n143\n")
	b.prints(`{ cat missing; (sleep 0.1; exit 4) & wait -n; } 2>/dev/null; echo $?`, "4\n")
}

func TestLines(t *testing.T) {
	whole := func(pattern, text string) bool {
		return regexp.MustCompile(`(?s)\A` + pattern + `\z`).MatchString(text)
	}
	for name, steps := range scripts {
		t.Run(name, func(t *testing.T) {
			b := start(t)
			b.prints("kept=yes\n"+bashrc, "")
			for _, want := range steps {
				got := b.submit(want.source).wait()
				if got.status != want.status || !whole(want.stdout, got.stdout) || !whole(want.stderr, got.stderr) {
					t.Errorf("got %#v\nwant %#v", got, want)
				}
			}
			b.prints(`echo "$kept"`, "yes\n")
		})
	}
}

func TestLongLine(t *testing.T) {
	text := strings.Repeat("é\t\\0123456789ab\n", 1<<16)
	start(t).prints("printf %s '"+text+"'", text)
}

func TestHalfALineDoesNotRun(t *testing.T) {
	b := start(t)
	encoded := shell.Encode("v=ran; : more")
	if got := b.submitEncoded(encoded[:len(encoded)-2]).wait(); got.status != 130 {
		t.Errorf("got %+v", got)
	}
	b.prints(`echo "$v"`, "\n")
}

func TestLinesLeaveNoTrace(t *testing.T) {
	b := start(t)
	b.prints(`:`, "")
	bash := procfs.Process(b.pid)
	descriptors := func() []int {
		fds, err := bash.Descriptors()
		b.check(err)
		return slices.DeleteFunc(fds, func(fd int) bool {
			target, _ := bash.Link(fmt.Sprint("fd/", fd))
			own, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", fd))
			inherited := fd > 3 && target == own
			return inherited || strings.HasPrefix(target, "/dev/pts/")
		})
	}
	for _, source := range []string{`v=1`, `exit 3`, `if then`, ": <<END\nEND", `set -e; false`} {
		b.submit(source).wait()
		b.until("bash to hold only its terminal", func() bool { return len(descriptors()) == 0 })
	}
	b.prints(`history`, "")

	stat, err := bash.Read("stat")
	b.check(err)
	if childFaults := strings.Fields(stat)[10]; childFaults != "0" || len(b.children()) > 0 {
		t.Errorf("bash has forked: %s", stat)
	}
	if files, _ := os.ReadDir(b.dir); len(files) > 0 {
		t.Errorf("bash wrote %v", files)
	}
}

func TestNoStatus(t *testing.T) {
	for _, source := range []string{`exec sleep 1000`, `exec ./missing`, `kill -KILL $$`, `builtin exit 3`} {
		if got := start(t).submit(source).wait(); got.status != noStatus {
			t.Errorf("%s gave %+v", source, got)
		}
	}
}

func TestClosedOutputEndsTheLine(t *testing.T) {
	b := start(t)
	l := b.submit(`kept=yes; : >begun; while :; do echo; done`)
	b.awaitFile("begun")
	l.stdout.Close()
	if got := l.wait(); got.status != 141 {
		t.Errorf("status %d", got.status)
	}
	b.prints(`echo $kept`, "yes\n")
}

func TestNewShellTakesOver(t *testing.T) {
	b := start(t)
	b.prints(`v=1`, "")
	b.reopen()
	l := b.submit(`v+=2; : >begun; while :; do :; done`)
	b.awaitFile("begun")
	b.reopen()
	if got := l.abort(nobody); got.status != 130 {
		t.Errorf("got %+v", got)
	}
	b.prints(`echo $v`, "12\n")
}

// A rollback can bring back a line that the daemon has forgotten.
func TestLineWaitsForAForgottenOne(t *testing.T) {
	b := start(t)
	b.submit(`: >begun; until [[ -e release ]]; do :; done; v=old; exit 7`)
	b.awaitFile("begun")
	b.reopen()
	l := b.submit(`echo $v`)
	b.create("release")
	if got := l.wait(); got != (result{stdout: "old\n"}) {
		t.Errorf("got %+v", got)
	}
}

func BenchmarkLine(tb *testing.B) {
	b := start(tb)
	b.prints(`:`, "")
	for tb.Loop() {
		b.prints(`:`, "")
	}
}
