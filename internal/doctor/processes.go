package doctor

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/kernel"
)

// rootOnly maps the one id that a probe's user namespace needs.
var rootOnly = []syscall.SysProcIDMap{{ContainerID: 0, HostID: 0, Size: 1}}

func probeNamespaces() (string, error) {
	// A directory cannot be run, so this error proves that all before the exec worked.
	_, err := syscall.ForkExec("/", []string{"probe"}, &syscall.ProcAttr{Sys: &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		UidMappings: rootOnly,
		GidMappings: rootOnly,
	}})
	if err != unix.EACCES {
		return "", fmt.Errorf("clone: %w", err)
	}
	return "user, mount, pid, network, IPC, UTS", nil
}

func probeSeccomp() (string, error) {
	action := uint32(unix.SECCOMP_RET_USER_NOTIF)
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_GET_ACTION_AVAIL, 0, uintptr(unsafe.Pointer(&action))); errno != 0 {
		return "", errno
	}
	return "filters with user notification", nil
}

func probePtrace() (string, error) {
	return "can stop and inspect a process", withTracee(syscall.SysProcAttr{}, func(pid int) error {
		return unix.PtraceGetRegs(pid, new(unix.PtraceRegs))
	})
}

func probeCheckpointRestore() (string, error) {
	self := os.Getpid()
	if _, err := kernel.CompareResource(self, self, kernel.AddressSpace); err != nil {
		return "", fmt.Errorf("kcmp: %w", err)
	}
	for _, path := range []string{"/proc/thread-self/children", "/proc/sys/kernel/ns_last_pid"} {
		if _, err := os.ReadFile(path); err != nil {
			return "", err
		}
	}
	return "kcmp, children, ns_last_pid, suspended seccomp", withTracee(syscall.SysProcAttr{}, func(pid int) error {
		return os.NewSyscallError("suspend seccomp", unix.PtraceSetOptions(pid, unix.PTRACE_O_SUSPEND_SECCOMP))
	})
}

// withTracee calls inspect on a child that stops at its exec, and so never runs.
func withTracee(attributes syscall.SysProcAttr, inspect func(pid int) error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	attributes.Ptrace, attributes.Pdeathsig = true, unix.SIGKILL
	pid, err := syscall.ForkExec("/proc/self/exe", []string{"probe"}, &syscall.ProcAttr{Sys: &attributes})
	if err != nil {
		return fmt.Errorf("trace a child: %w", err)
	}
	if !await(pid).Stopped() {
		return errors.New("a traced child did not stop")
	}
	defer func() {
		_ = unix.Kill(pid, unix.SIGKILL)
		await(pid)
	}()
	return inspect(pid)
}

func await(pid int) (status unix.WaitStatus) {
	for {
		if _, err := unix.Wait4(pid, &status, 0, nil); err != unix.EINTR {
			return status
		}
	}
}
