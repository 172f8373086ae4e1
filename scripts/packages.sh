# shellcheck shell=bash
# Gets missing programs from Debian's packages, with or without root. Sourced by scripts/with.

say() { printf '==> %s\n' "$*" >&2; }
die() { printf '%s\n' "$@" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }

# Root runs PostgreSQL as another account, which cannot read root's home.
if ((EUID == 0)); then tools=/var/cache/landlord; else tools=${XDG_CACHE_HOME:-$HOME/.cache}/landlord; fi
unpacked=$tools/debian

use_unpacked() {
    [[ -d $unpacked ]] || return 0
    local libraries=("$unpacked"/usr/lib/*-linux-gnu*)
    export PATH=$PATH:$unpacked/usr/bin LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${libraries[0]}
}
use_unpacked

descriptions=() packages=() probes=()

# want DESCRIPTION 'PACKAGE...' PROBE...: notes the packages for install_wanted, unless PROBE succeeds.
want() {
    "${@:3}" >/dev/null 2>&1 && return 0
    descriptions+=("$1") probes+=("$(printf '%q ' "${@:3}")")
    local package
    for package in $2; do packages+=("$package"); done
}

apt_install() {
    "$@" apt-get update --quiet=2
    "$@" env DEBIAN_FRONTEND=noninteractive apt-get install --quiet=2 --no-install-recommends "${packages[@]}" >/dev/null
}

# Without root, apt can still download packages and their missing dependencies into a folder of ours.
apt_unpack() {
    local state=$tools/apt archive program
    local apt=(apt-get --quiet=2 -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o Debug::NoLocking=1)
    mkdir -p "$state"/{lists,archives}/partial "$unpacked"
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends "${packages[@]}"
    for archive in "$state"/archives/*.deb; do
        [[ -f $archive ]] && dpkg --extract "$archive" "$unpacked" && rm "$archive"
    done
    # apt skips PostgreSQL's client programs if the system has them, but we look for them beside the server.
    for program in /usr/lib/postgresql/*/bin/*; do
        [[ -d $unpacked${program%/*} && ! -e $unpacked$program ]] && ln -s "$program" "$unpacked$program"
    done
    use_unpacked
}

install_wanted() {
    ((${#probes[@]})) || return 0
    has apt-get || die "Please install these, and run this again:" "${descriptions[@]/#/  - }"
    if ((EUID == 0)); then
        say "Installing ${packages[*]}"
        apt_install
    elif has sudo && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && say "sudo installs ${packages[*]}" && sudo -v; }; }; then
        apt_install sudo
    else
        say "Unpacking ${packages[*]} into $unpacked"
        apt_unpack
    fi
    local at
    for at in "${!probes[@]}"; do
        eval "${probes[at]}" >/dev/null 2>&1 ||
            die "Still missing: ${descriptions[at]}." "As root, run: apt-get install ${packages[*]}"
    done
}
