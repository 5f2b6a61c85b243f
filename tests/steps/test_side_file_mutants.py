import random

from tests.support.side_file_mutations import Pairs


def test_damaged_side_files_always_give_a_report(tmp_path):
    pairs = Pairs(tmp_path)
    reports = [pairs.check_mutant(random.Random(seed).randrange) for seed in range(40)]
    assert len({finding.rule for report in reports for finding in report.models[0].findings}) >= 5
