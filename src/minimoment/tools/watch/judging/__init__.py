"""From readings to findings, while the run goes on."""
