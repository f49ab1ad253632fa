package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	v1 "github.com/deltabox/deltabox/api/deltabox/v1"
	"github.com/deltabox/deltabox/client"
)

func checkpointCommand() *cobra.Command {
	var options client.CheckpointOptions
	var metadata string
	cmd := &cobra.Command{
		Use:   "checkpoint BOX [-m LABEL]",
		Short: "Save a sandbox's files and processes, and print the checkpoint's id",
		Args:  arguments(1, 1),
		RunE: connected(func(cmd *cobra.Command, daemon *client.Client, args []string) error {
			// Some editors start a file with a byte order mark, which is no part of its JSON.
			options.Metadata = []byte(strings.TrimPrefix(metadata, "\ufeff"))
			checkpoint, err := daemon.Sandbox(args[0]).Checkpoint(cmd.Context(), options)
			if err != nil {
				return err
			}
			return report(cmd, toCheckpointJSON(checkpoint), func(w io.Writer) { fmt.Fprintln(w, checkpoint.Id) })
		}),
	}
	flags := cmd.Flags()
	flags.StringVarP(&options.Label, "label", "m", "", "name the checkpoint `LABEL`, which is unique in its sandbox")
	flags.StringVar(&metadata, "meta", "", "attach any `JSON` value")
	flags.BoolVar(&options.FilesOnly, "files-only", false, "save no processes; a rollback to the checkpoint ends them all")
	return reporting(cmd)
}

func rollbackCommand() *cobra.Command {
	var strategy v1.Strategy
	cmd := &cobra.Command{
		Use:   "rollback BOX ID-OR-LABEL",
		Short: "Return a sandbox's files and processes to a checkpoint",
		Args:  arguments(2, 2),
		RunE: connected(func(cmd *cobra.Command, daemon *client.Client, args []string) error {
			done, err := daemon.Sandbox(args[0]).RollbackUsing(cmd.Context(), args[1], strategy)
			if err != nil {
				return err
			}
			warn(cmd, done.Warnings...)
			return report(cmd, toRollbackJSON(done), func(w io.Writer) {
				fmt.Fprintf(w, "rolled back to %s in %.1f ms (processes: %d patched, %d rebuilt, %d ended)\n",
					title(done.Checkpoint), milliseconds(done.Duration), done.Patched, done.Rebuilt, done.Ended)
			})
		}),
	}
	cmd.Flags().Var((*strategyFlag)(&strategy), "strategy", "patch live processes, rebuild them all, or choose for each (default auto)")
	return reporting(cmd)
}

// title is a checkpoint's id, and its label if it has one.
func title(checkpoint *v1.Checkpoint) string {
	if checkpoint.Label == "" {
		return checkpoint.Id
	}
	return checkpoint.Id + " " + printable(checkpoint.Label)
}
