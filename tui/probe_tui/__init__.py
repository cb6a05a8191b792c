"""`probe view`: the terminal trace browser. It draws what `probe_lsp.analysis` computes."""
