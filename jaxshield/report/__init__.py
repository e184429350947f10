"""English text, HTML pages and figures that present a finding."""
