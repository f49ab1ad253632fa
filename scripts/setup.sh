# shellcheck shell=bash
# Sourced by the other scripts. It moves to the repository's root, and installs only what is missing.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

readonly go_version=1.26.8
readonly cache=$PWD/.cache
export CGO_ENABLED=0
export PATH=$PATH:/usr/sbin:/sbin

die() {
	echo "${0##*/}: $*" >&2
	exit 1
}

[[ $(uname -sm) == "Linux x86_64" ]] || die "DeltaBox needs Linux on x86-64"

# as_root is a prefix for commands. sudo would reset PATH, and drop the choice of a home.
as_root=()
if ((EUID != 0)); then
	as_root=(sudo env "PATH=$cache/go/bin:$PATH" "DELTABOX_HOME=${DELTABOX_HOME:-}")
fi

need_root() {
	((EUID == 0)) || command -v sudo >/dev/null || die "this needs root, and there is no sudo"
}

need_packages() {
	command -v dpkg-query >/dev/null || {
		echo "This is not Debian or Ubuntu; assuming that these are installed: $*" >&2
		return
	}
	local package missing=()
	for package; do
		[[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
	done
	((${#missing[@]})) || return 0
	need_root
	echo "Installing ${missing[*]}" >&2
	# One unreachable source should not stop an install that the others can serve.
	"${as_root[@]}" apt-get update -qq >&2 || true
	"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >&2
}

go_is_new_enough() {
	local have want
	have=$(cd / && GOTOOLCHAIN=local go env GOVERSION 2>/dev/null) || return
	want=$(sed -n 's/^go //p' go.mod)
	printf '%s\n' "go$want" "$have" | sort --version-sort --check=quiet
}

need_go() {
	go_is_new_enough && return
	unset GOROOT
	PATH=$cache/go/bin:$PATH
	go_is_new_enough && return

	need_packages curl ca-certificates
	echo "Installing Go $go_version in $cache/go" >&2
	local url=https://dl.google.com/go/go$go_version.linux-amd64.tar.gz download=$cache/go.partial sum
	rm -rf "$download" "$cache/go"
	mkdir -p "$download"
	curl -fsSL --retry 3 -o "$download/go.tar.gz" "$url"
	sum=$(curl -fsSL --retry 3 "$url.sha256")
	sha256sum --check --status <<<"$sum  $download/go.tar.gz" || die "$url does not match its checksum"
	tar -C "$download" -xzf "$download/go.tar.gz"
	mv "$download/go" "$cache/go"
	rm -r "$download"
	hash -r
}

# need_go_tool PACKAGE@VERSION puts a program of exactly that version on PATH.
need_go_tool() {
	local dir=$cache/tools/${1##*/}
	[[ -d $dir && -n $(ls "$dir") ]] || GOBIN=$dir go install "$1"
	PATH=$dir:$PATH
}

# build makes bin/deltabox, and installs what it needs to run.
build() {
	need_packages ca-certificates git python3 xfsprogs
	need_go
	go build -o bin/ ./cmd/...
}
