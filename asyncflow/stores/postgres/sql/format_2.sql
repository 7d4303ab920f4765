-- `advance` takes one more parameter. It has a default, so workers that are still running are not disturbed.
drop function if exists advance;
