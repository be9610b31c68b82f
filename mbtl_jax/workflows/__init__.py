"""One public function per command: an experiment, then its report."""
