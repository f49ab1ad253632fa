package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/deltabox/deltabox/client"
)

const timeoutUsage = "kill the command's processes after this long (2s, or a number of seconds), and exit 124"

func execCommand() *cobra.Command {
	var command client.Command
	var detach, interactive, tty bool
	cmd := &cobra.Command{
		Use:   "exec [-d] [-i] [-t] [-w DIR] [-e K=V] [--user U] BOX CMD...",
		Short: "Run a program in a sandbox, and pass on its output and exit code",
		Args: func(cmd *cobra.Command, args []string) error {
			if command.Argv = commandAfterBox(args); len(command.Argv) == 0 {
				return usage(cmd)
			}
			if detach && interactive {
				return errors.New("-d and -i do not go together: a detached command has no input")
			}
			return nil
		},
		RunE: connected(func(cmd *cobra.Command, daemon *client.Client, args []string) error {
			box := daemon.Sandbox(args[0])
			if tty {
				command.Terminal = terminalSize()
			}
			if detach {
				pid, err := box.Detach(cmd.Context(), command)
				if failure, ok := errors.AsType[*client.StartError](err); ok {
					warn(cmd, failure.Error())
					return exitStatus(failure.Exit.Code)
				} else if err == nil {
					_, err = fmt.Fprintln(cmd.OutOrStdout(), pid)
				}
				return err
			}
			// In raw mode even Ctrl-C is only a key, so -t alone must pass the keys on too.
			if interactive || (tty && stdinIsTerminal()) {
				command.Stdin = os.Stdin
			}
			command.Stdout, command.Stderr = cmd.OutOrStdout(), cmd.ErrOrStderr()
			return foreground{terminal: tty, start: func(ctx context.Context) (*client.Running, error) {
				return box.Start(ctx, command)
			}}.run(cmd)
		}),
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.BoolVarP(&detach, "detach", "d", false, "print the pid and return at once; the output is discarded")
	flags.BoolVarP(&interactive, "interactive", "i", false, "pass standard input on")
	flags.BoolVarP(&tty, "tty", "t", false, "run on a terminal")
	flags.StringVarP(&command.Dir, "workdir", "w", "", "run in `DIR` (default /)")
	flags.StringArrayVarP(&command.Env, "env", "e", nil, "set the variable `K=V` (repeatable)")
	flags.StringVarP(&command.User, "user", "u", "", "run as `U`: NAME, UID, NAME:GROUP or UID:GID")
	flags.Var((*timeoutFlag)(&command.Timeout), "timeout", timeoutUsage)
	return cmd
}

func commandAfterBox(args []string) []string {
	if slices.Index(args, "--") == 1 {
		return args[2:]
	}
	return args[min(1, len(args)):]
}

func shellCommand() *cobra.Command {
	var line client.Line
	cmd := &cobra.Command{
		Use:   "shell BOX ['LINE']",
		Short: "Run a line in a sandbox's persistent bash, or attach to its terminal",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 && line.Timeout != 0 {
				return errors.New("--timeout needs a LINE to run")
			}
			if len(args) > 2 {
				return fmt.Errorf("%w; put the LINE in quotes", usage(cmd))
			}
			return arguments(1, 2)(cmd, args)
		},
		RunE: connected(func(cmd *cobra.Command, daemon *client.Client, args []string) error {
			box := daemon.Sandbox(args[0])
			if len(args) == 1 {
				return foreground{terminal: true, detachOnSignal: true, start: func(ctx context.Context) (*client.Running, error) {
					return box.Attach(ctx, terminalSize(), os.Stdin, cmd.OutOrStdout())
				}}.run(cmd)
			}
			line.Source, line.Stdout, line.Stderr = args[1], cmd.OutOrStdout(), cmd.ErrOrStderr()
			return foreground{start: func(ctx context.Context) (*client.Running, error) {
				return box.StartShell(ctx, line)
			}}.run(cmd)
		}),
	}
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error {
		if strings.HasPrefix(err.Error(), "unknown") {
			return fmt.Errorf("%w; if that is part of the LINE, put the LINE in quotes", err)
		}
		return err
	})
	cmd.Flags().Var((*timeoutFlag)(&line.Timeout), "timeout", timeoutUsage)
	return cmd
}
