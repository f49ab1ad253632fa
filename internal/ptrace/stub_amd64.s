#include "textflag.h"

// These routines are copied into other processes and never run in this one. They use no address of
// their own, and each ends with two UD2s, by which stub.go finds its length.

// runCalls makes the system calls in the table from R12 to R13, stopping after one that fails unless
// it is optional, and then sends itself the signal in R14. A breakpoint would be shorter, but it
// resets the handler of a process that blocks or ignores SIGTRAP.
TEXT runCalls<>(SB), NOSPLIT|NOFRAME, $0
next:
	CMPQ R12, R13
	JCC  done
	MOVL 0(R12), AX
	MOVQ 8(R12), DI
	MOVQ 16(R12), SI
	MOVQ 24(R12), DX
	MOVQ 32(R12), R10
	MOVQ 40(R12), R8
	MOVQ 48(R12), R9
	SYSCALL
	MOVQ AX, 56(R12)
	ADDQ $64, R12
	CMPQ AX, $-4095
	JCS  next
	CMPL -60(R12), $0
	JNE  next

done:
	MOVL $186, AX // gettid
	SYSCALL
	MOVQ AX, DI
	MOVQ R14, SI
	MOVL $200, AX // tkill
	SYSCALL
	UD2
	UD2

// finishWrite writes the rest of a buffer whose write(2) was cut short, and returns to the caller as
// if it had been one call. The stack holds the count written before, and the return address.
TEXT finishWrite<>(SB), NOSPLIT|NOFRAME, $0
	SYSCALL
	BYTE $0x59 // pop rcx
	LEAQ 0(AX)(CX*1), R11
	CMPQ AX, $0
	CMOVQLT CX, R11
	MOVQ R11, AX
	SUBQ CX, SI
	ADDQ CX, DX
	BYTE $0xc2; WORD $128 // ret, and step back over the red zone
	UD2
	UD2

// reap is a sandbox's init. It writes the siginfo of each child that ends to descriptor 0, and exits
// when the other end is closed. Descriptor 1 is a signalfd for SIGCHLD, and R15 points at scratch
// memory. A child is reported before it is reaped, so starting over at any point loses nothing.
TEXT reap<>(SB), NOSPLIT|NOFRAME, $0
look:
	MOVL $0, 16(R15)
	XORL DI, DI
	XORL SI, SI
	MOVQ R15, DX
	MOVL $0x41000005, R10 // __WALL | WNOWAIT | WEXITED | WNOHANG
	XORL R8, R8
	MOVL $247, AX         // waitid
	SYSCALL
	CMPL 16(R15), $0
	JEQ  sleep
	MOVQ R15, SI
	MOVL $32, DX
	MOVL $1, AX           // write
	SYSCALL
	MOVL 16(R15), DI
	XORL SI, SI
	MOVL $0x40000001, DX  // __WALL | WNOHANG
	XORL R10, R10
	MOVL $61, AX          // wait4
	SYSCALL
	JMP  look

sleep:
	MOVQ $0, 0(R15)
	MOVL $1, 8(R15)
	MOVL $1, 12(R15) // POLLIN
	MOVQ R15, DI
	MOVL $2, SI
	MOVQ $-1, DX
	MOVL $7, AX      // poll
	SYSCALL
	CMPW 6(R15), $0
	JNE  quit
	MOVL $1, DI
	MOVQ R15, SI
	MOVL $128, DX
	XORL AX, AX      // read
	SYSCALL
	JMP  look

quit:
	XORL DI, DI
	MOVL $231, AX // exit_group
	SYSCALL
	UD2
	UD2

// func routines() (calls, write, init *byte)
TEXT ·routines(SB), NOSPLIT, $0-24
	LEAQ runCalls<>(SB), AX
	MOVQ AX, calls+0(FP)
	LEAQ finishWrite<>(SB), AX
	MOVQ AX, write+8(FP)
	LEAQ reap<>(SB), AX
	MOVQ AX, init+16(FP)
	RET
