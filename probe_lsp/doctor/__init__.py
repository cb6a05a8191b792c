"""Finding out what works on this machine, by trying it on small processes of probe's own."""
