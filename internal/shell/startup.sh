# The half of the protocol that lives inside bash. The descriptor numbers, the key and the markers
# match line.go, terminal.go and markers.go.
#
# A line arrives as descriptors 241 (ticket), 242 (source), 243 (stdout), 244 (stderr) and 245 (status).
# They stay there, since bash cannot make a copy that is closed on exec.
#
# shellcheck shell=bash disable=SC2016 # Hooks and traps are expanded when they run.

exec 3<&-
unset __deltabox_startup PROMPT_COMMAND HISTFILE MAILCHECK
set +o histexpand
PS1='\u@\h:\w\$ '

# All state is in one array, because `set -a` does not export arrays.
declare -A __deltabox=(
	[phase]=idle   # idle, running, or ended and not yet reported
	[status]=0     # of the last line
	[source]=''    # of the line that is starting
	[options]=''   # letters of `set` options to turn on when a line starts
	[prompt_at]='' # the command number at a primary prompt; -1 at a secondary one; empty if unknown
	[step]=''      # what the middle of the key's macro is bound to
	[thrown_at]=-2 # the command number at the last __deltabox_throw
	[number]='\#'
	[stashed]=''   # whether typed text has been put aside
)

__deltabox_is_modern() { ((BASH_VERSINFO[0] * 10 + BASH_VERSINFO[1] >= 51)); }

# Outside a sourced file, finished commands would stay in the job table until the line ends, where
# `jobs`, `%1` and `wait -n` would find them. Older versions would write the here-string to disk.
__deltabox[run]='\builtin eval -- "${__deltabox[source]}" </dev/null >&243 2>&244'
if __deltabox_is_modern; then
	__deltabox[run]="\\builtin . /proc/self/fd/0 <<<'${__deltabox[run]}'"
fi

# A line runs from PROMPT_COMMAND: outside any function, trap or readline call, and with new jobs
# unannounced. The braces keep the rest out of a `set -x` trace.
__deltabox[hook]='if { __deltabox_begin "$?"; } 2>/dev/null; then '${__deltabox[run]}\
'; fi; { __deltabox_end "$?" && \builtin :; } 2>/dev/null'

# As part of PS2 this shows nothing.
__deltabox[secondary]='${__deltabox[none$((__deltabox[prompt_at]=-1))]-}'

# __deltabox_mark tells the daemon something through the terminal, which bash keeps at 255.
__deltabox_mark() {
	local kind
	case $1 in
	hide) kind=1 ;;
	show) kind=2 ;;
	prompt) kind=3 ;;
	detach) kind=4 ;;
	unfinished) kind=5 ;;
	esac
	builtin printf '\e]7770;%d;%d\a' "$kind" "${2-0}" >&255
}

# __deltabox_hook puts the hook first in PROMPT_COMMAND, and keeps whatever else is there.
__deltabox_hook() {
	local others=${PROMPT_COMMAND-}
	[[ $others == "${__deltabox[hook]}"* ]] && return
	__deltabox[prompt_at]=''
	PROMPT_COMMAND=${__deltabox[hook]}${others:+$'\n'}${others//"${__deltabox[hook]}"/:}
}

# __deltabox_guard renews what keeps the shell alive and reachable, since any command can undo it.
__deltabox_guard() {
	__deltabox_hook
	[[ ${PS2-} == *"${__deltabox[secondary]}"* ]] || PS2=${PS2-}${__deltabox[secondary]}
	builtin set -o errtrace
	builtin trap '{ __deltabox_failed "$?" "$_"; } 2>/dev/null' ERR
	builtin trap '{ __deltabox_failed "$?"; } 2>/dev/null' EXIT
	builtin trap '{ __deltabox_abort 130; } 2>/dev/null' URG
	builtin trap '{ __deltabox_abort 141; } 2>/dev/null' PIPE
	builtin unset TMOUT
	IGNOREEOF=1000
	[[ -o emacs || -o vi ]] || builtin set -o emacs
	# POSIX mode prefers this builtin to a function.
	if [[ -o posix ]]; then builtin enable -n exit; else builtin enable exit; fi
}

__deltabox_waiting() { builtin read -r -t 0 -u 241; }

# __deltabox_begin succeeds if there is a line to run, and gets it ready.
__deltabox_begin() {
	__deltabox[typed_status]=$1
	__deltabox[prompt_at]=${__deltabox[number]@P}
	# After a throw, $? is ours and not the user's.
	__deltabox_mark prompt "$((__deltabox[prompt_at] == __deltabox[thrown_at] ? 0 : $1))"
	# A line that was thrown to the top level has skipped the rest of its hook.
	__deltabox_report "$1"
	__deltabox_waiting && __deltabox_take
}

__deltabox_take() {
	local ticket='' header='' text=''
	builtin read -r -N 1 -u 241 ticket
	if [[ $ticket ]]; then
		builtin read -r -N 11 -u 242 header && builtin read -r -N "${header:1}" -u 242 text || text=''
	fi
	exec 241<&- 242<&-
	__deltabox[phase]=ended
	if [[ -z $text ]]; then
		# The line was cancelled, or its sender went away halfway through it.
		__deltabox[status]=130
		return 1
	fi
	builtin printf -v '__deltabox[source]' %b "$text"
	__deltabox_guard
	__deltabox[options]+=${-//[^exv]/}
	builtin set +exv
	if [[ $header == '?'* ]] && ! __deltabox_check_syntax; then
		__deltabox[status]=2
		return 1
	fi
	__deltabox[source]='{ __deltabox_enter && \builtin :; } 2>/dev/null'$'\n'${__deltabox[source]}
	__deltabox_mark show
	return 0
}

# Bash runs an unterminated heredoc with a warning, and early 5.2 corrupts its heap at an unterminated
# `$(`. Inside braces both are plain syntax errors. The second pass is for a message that names no brace.
__deltabox_check_syntax() {
	__deltabox_parse $'\n\n}' && return
	__deltabox_parse '' 2>&244
	return 1
}

# This needs a subshell, because an interactive shell runs whatever follows some syntax errors.
__deltabox_parse() (
	# The line may turn this on before it uses it.
	builtin shopt -s extglob
	builtin eval "return 0; { :; ${__deltabox[source]}$1"
)

# __deltabox_enter is the first command of every line. It leaves $? as the last line did.
__deltabox_enter() {
	__deltabox[source]=''
	__deltabox[phase]=running
	__deltabox_restore_options exv
	return "${__deltabox[status]}"
}

__deltabox_restore_options() {
	local letters=${__deltabox[options]//[^$1]/}
	__deltabox[options]=${__deltabox[options]//[$1]/}
	[[ -z $letters ]] || builtin set "-$letters"
}

# Between lines `set -e` is held back, so that a prompt or a typed command cannot end the shell.
__deltabox_hold_errexit() {
	[[ -o errexit ]] || return 0
	builtin set +e
	__deltabox[options]+=e
}

# __deltabox_end leaves $? as the rest of PROMPT_COMMAND expects it.
__deltabox_end() {
	__deltabox_report "$1"
	__deltabox_guard
	return "${__deltabox[typed_status]}"
}

__deltabox_report() {
	__deltabox_settle "$1"
	__deltabox_hold_errexit
	[[ ${__deltabox[phase]} == ended ]] || return 0
	# Thrown out of a trap, older versions believe that they are still in it until another has run.
	__deltabox_is_modern || builtin kill -URG "$$"
	# An abort amid the forks of a pipeline leaves its process group behind for the next job to join.
	((__deltabox[status] != 130)) || (builtin :)
	__deltabox_restore_options xv
	# After a rollback to the middle of a line, the descriptors may already be the next line's.
	if ! __deltabox_waiting; then
		# Once the status is out they certainly may be, so it goes through a temporary copy.
		{
			exec 243>&- 244>&- 245>&-
			builtin printf '%d\n' "${__deltabox[status]}"
		} >&245
	fi
	__deltabox[phase]=idle
	[[ -z ${__deltabox[stashed]} ]] || __deltabox_mark hide
}

# __deltabox_settle fixes the status of the running line, if there is one.
__deltabox_settle() {
	[[ ${__deltabox[phase]} == running ]] || return 0
	__deltabox[phase]=ended __deltabox[status]=$1
}

# __deltabox_throw drops everything that bash is running and goes to the next prompt, as Ctrl-C does.
# Its argument is the status of the line, if one is running.
__deltabox_throw() {
	__deltabox_settle "$1"
	__deltabox_hold_errexit
	__deltabox_hook
	__deltabox[thrown_at]=${__deltabox[number]@P}
	[[ -z ${__deltabox[stashed]} ]] || __deltabox_mark hide
	# Older versions would die of the signal. A builtin with too many arguments has much the same effect.
	__deltabox_is_modern || builtin shift 0 0
	builtin trap - INT
	builtin kill -INT "$$"
	builtin :
}

__deltabox_abort() {
	[[ ${__deltabox[phase]} != running ]] || __deltabox_throw "$1"
}

# __deltabox_failed gets ahead of `set -e`. A failed command reaches it through the ERR trap, and a
# failed expansion or a syntax error through the EXIT trap.
__deltabox_failed() {
	[[ -o errexit && $BASHPID == "$$" ]] || return 0
	__deltabox_throw "$1"
}

__deltabox_exit() {
	local status=$1
	shift
	[[ ${1-} == -- ]] && shift
	if [[ $BASHPID != "$$" ]]; then
		builtin enable exit
		builtin exit "${1-$status}" 2>&249
	elif [[ $# == 0 ]]; then
		# As the first command after a throw, it would repeat our status and not the user's.
		if [[ ${__deltabox[phase]} == idle ]] &&
			((__deltabox[prompt_at] == __deltabox[thrown_at] && status == __deltabox[typed_status])); then
			status=0
		fi
	elif [[ $1 =~ ^([-+]?)([0-9]+)$ ]]; then
		status=$((${BASH_REMATCH[1]}10#${BASH_REMATCH[2]} & 255))
	else
		builtin printf 'bash: exit: %s: numeric argument required\n' "$1" >&249
		status=2
	fi
	[[ ${__deltabox[phase]} == running ]] || __deltabox_mark detach "$status"
	__deltabox_throw "$status"
}

exit() { { __deltabox_exit "$?" "$@"; } 249>&2 2>/dev/null; }

# The daemon's key is a macro of three steps: put typed text aside, accept the empty line so that the
# hook runs, and bring the text back at the next prompt.
__deltabox_stash() {
	local step=redraw-current-line number=${__deltabox[number]@P}
	__deltabox_hook
	if [[ ${__deltabox[phase]} == idle ]] && ! __deltabox_waiting; then
		:
	elif [[ ${__deltabox[prompt_at]:-$number} != "$number" ]]; then
		# Accepting a line now could run half of the user's command, or answer its `read -e`.
		__deltabox_mark unfinished
	else
		__deltabox_mark hide
		__deltabox[stashed]=yes __deltabox[text]=$READLINE_LINE __deltabox[point]=$READLINE_POINT
		READLINE_LINE='' READLINE_POINT=0 step=accept-line
	fi
	[[ $step == "${__deltabox[step]}" ]] || __deltabox_bind "\"\\e[7772~\": $step"
	__deltabox[step]=$step
}

__deltabox_unstash() {
	[[ ${__deltabox[stashed]} ]] || return 0
	READLINE_LINE=${__deltabox[text]} READLINE_POINT=${__deltabox[point]}
	__deltabox[stashed]=''
	__deltabox_mark show
}

__deltabox_bind() {
	local keymap
	for keymap in emacs vi-insert vi-command; do builtin bind -m "$keymap" "$@"; done
}

__deltabox_bind '"\e[7770~": "\e[7771~\e[7772~\e[7773~"'
__deltabox_bind -x '"\e[7771~": { __deltabox_stash; } 2>/dev/null'
__deltabox_bind -x '"\e[7773~": { __deltabox_unstash; } 2>/dev/null'
# An abort can cut the first stash short, and must not leave the middle step unbound.
__deltabox[step]=accept-line
__deltabox_bind '"\e[7772~": accept-line'
__deltabox_guard
__deltabox[prompt_at]=${__deltabox[number]@P}
# Returning would put PIPESTATUS back as it was before any command, which leaves it empty for good.
__deltabox_throw 0
