"""A conversion is a list of files, which need not be of one model."""

from dataclasses import replace

import pytest

import ggtools
from ggtools.conversion import choose, writing
from ggtools.conversion.job import Job
from ggtools.conversion.translate import open_model
from ggtools.pipeline.execute import Workers
from tests.support.places import MINI, SAMPLES


def job_for(folder, path):
    opened = open_model(folder, tokenizer=False)
    types, fallbacks = choose.choose_types(opened.gguf, None, choose.Choices())
    return Job(opened.gguf, path, None, types, fallbacks, source=opened.source)


@pytest.fixture
def jobs(out):
    return [job_for(MINI, out), job_for(SAMPLES / "tiny-llama", out.with_name("other.gguf"))]


def test_each_file_is_written_and_verified_against_its_own_source(jobs, tmp_path):
    files = writing.write(jobs, [], Workers(), [], force=False, verify=True)
    for job, file, folder in zip(jobs, files, (MINI, SAMPLES / "tiny-llama"), strict=True):
        assert (file.report.file, file.report.ok) == (str(job.path), True)
        ggtools.convert(folder, alone := tmp_path / "alone.gguf", tokenizer=False, force=True)
        assert job.path.read_bytes() == alone.read_bytes()


def test_no_file_is_kept_if_one_fails(jobs, out):
    jobs[1] = replace(jobs[1], source=jobs[0].source)
    with pytest.raises(ggtools.VerificationError, match=r"other\.gguf"):
        writing.write(jobs, [], Workers(), [], force=False, verify=True)
    assert not list(out.parent.iterdir())
