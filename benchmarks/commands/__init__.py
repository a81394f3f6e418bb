"""One module for each subcommand. To add one, write its module and list it in `options.py`.

A module has one generator, `measure(run, workload)`. It checks its contenders, and yields a
`Contest` for the harness to time, or a finished `Row`. With `--against`, another build runs the
same module, so it uses only dense_emb's public names. With `--ranks`, every rank runs it.
"""
