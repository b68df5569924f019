"""Downloads, against a server on the loopback interface."""

import gzip
import hashlib
import importlib.util
import shutil
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import nibabel as nb
import numpy as np
import pytest

from bids_ecgcn.cli.tools import main
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases import builtin, files, load_atlas
from bids_ecgcn.inputs.atlases.builtin import SCHAEFER_SIZES

CONTENT = gzip.compress(b"labels" * 100, mtime=0)
PINNED = files.AtlasFile("MNI152/pinned.nii.gz", hashlib.sha256(CONTENT).hexdigest())
SURFACE = builtin._yeo_templateflow("R", 10242)
CLIENTS = replace(SURFACE, checksum=hashlib.md5(CONTENT).hexdigest())


def put(path, content=CONTENT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = SimpleNamespace(
        served=tmp_path / "www", folder=tmp_path / "atlases", home=tmp_path / "tf", asked=[]
    )

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            site.asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site.served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(files, "CBIG", (f"{url}/first", url))
        monkeypatch.setattr(files, "_YEO", "")
        monkeypatch.setattr(files, "TEMPLATEFLOW", (url,))
        monkeypatch.setattr(files, "TIAN", (f"{url}/tian",))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("BIDS_ECGCN_ATLASES", str(site.folder))
        monkeypatch.setenv("TEMPLATEFLOW_HOME", str(site.home))
        monkeypatch.delenv("BIDS_ECGCN_OFFLINE", raising=False)
        yield site
        server.shutdown()


def test_parallel_jobs_download_from_the_second_source_and_later_ones_not_at_all(site):
    put(site.served / PINNED.upstream)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: PINNED.fetch().read_bytes(), range(8))) == {CONTENT}
    assert list(site.folder.iterdir()) == [site.folder / PINNED.name]
    site.asked.clear()
    PINNED.fetch()
    assert not site.asked


@pytest.mark.parametrize(
    ("file", "content"),
    [(PINNED, gzip.compress(b"other", mtime=0)), (CLIENTS, CONTENT[:-4])],
)
def test_a_wrong_download_is_never_kept(site, file, content):
    put(site.served / file.upstream, content)
    with pytest.raises(InputError, match="what arrived is not that file"):
        file.fetch()
    assert not site.folder.exists()


def test_templateflows_client_passes_over_a_placeholder_and_leaves_the_home_alone(
    site, monkeypatch
):
    monkeypatch.setenv("TEMPLATEFLOW_USE_DATALAD", "1")
    put(site.home / CLIENTS.upstream, b"")
    put(site.served / CLIENTS.upstream)
    assert CLIENTS.fetch().read_bytes() == CONTENT
    assert site.asked == [f"/{CLIENTS.upstream}"]
    assert [path.read_bytes() for path in site.home.rglob("*.*")] == [b""]
    assert "templateflow" not in sys.modules


def test_templateflows_tables_come_with_its_client_and_a_missing_image_is_named(site):
    table = builtin._former_table(300).fetch().read_text()
    assert len(table.splitlines()) == 301 and not site.asked
    with pytest.raises(InputError, match="status code 404"):
        SURFACE.fetch()


def test_offline_the_error_says_which_file_to_put_where(site, monkeypatch):
    with pytest.raises(InputError, match="HTTP 404") as error:
        load_atlas("Yeo114")
    assert f"{builtin.VOLUME.urls[0]} in {site.folder}" in str(error.value)
    site.asked.clear()
    monkeypatch.setenv("BIDS_ECGCN_OFFLINE", "1")
    put(site.folder / PINNED.name, b"edited")
    with pytest.raises(InputError, match="damaged or another version"):
        PINNED.fetch()
    assert not site.asked


def test_a_folder_that_cannot_be_written_is_named(site):
    put(site.served / PINNED.upstream)
    site.folder.touch()
    with pytest.raises(InputError, match="Set BIDS_ECGCN_ATLASES to a folder"):
        PINNED.fetch()


def test_yeo17_reads_templateflows_surface_by_label_name(site, monkeypatch):
    networks = np.arange(10242) % 18
    image = nb.GiftiImage(darrays=[nb.gifti.GiftiDataArray((1000 - networks).astype(np.int32))])
    for number in range(18):
        label = nb.gifti.GiftiLabel(1000 - number)
        label.label = f"17Networks_{number}" if number else "FreeSurfer_Defined_Medial_Wall"
        image.labeltable.labels.append(label)
    made = replace(SURFACE, checksum=hashlib.md5(image.to_bytes()).hexdigest())
    monkeypatch.setattr(builtin, "_yeo_templateflow", lambda *mesh: made)
    put(site.home / made.upstream, image.to_bytes())
    found = load_atlas("Yeo17").on_surface("fsaverage5", "R", 10242)
    np.testing.assert_array_equal(found.rows, networks - 1)


def test_templateflows_index_lists_every_file_that_is_asked_of_it():
    package = Path(importlib.util.find_spec("templateflow").origin).parent
    wanted = [file for size in SCHAEFER_SIZES for file in builtin.Schaefer.files(size)]
    wanted = [f for f in wanted + builtin.Yeo17.files() if f.archive is files.Archive.TEMPLATEFLOW]
    with zipfile.ZipFile(package / "conf/templateflow-skel.zip") as index:
        assert {file.upstream for file in wanted} <= set(index.namelist())
        for file in (file for file in wanted if file.name.endswith(".tsv")):
            assert file._is_intact(index.read(file.upstream))


def test_tian_is_fetched_from_its_own_archive_and_checked(site, shared):
    for file in builtin.Tian.files(1):
        put(site.served / "tian" / file.name, (shared / "data/atlases" / file.name).read_bytes())
    for file in builtin.Tian.files(2):
        put(site.served / "tian" / file.name)
    for name, code in (("tians1", 0), ("TianS1+TianS2", 2)):
        with pytest.raises(SystemExit) as stop:
            main(["fetch-atlases", name])
        assert stop.value.code == code
    assert {path.name for path in site.folder.iterdir()} == {f.name for f in builtin.Tian.files(1)}


def test_fetch_atlases_fills_a_folder_that_works_alone(site, shared, monkeypatch):
    for file in builtin.Yeo114.files():
        place = site.home if file is builtin.TABLE else site.served
        put(place / file.upstream, (shared / "data/atlases" / file.name).read_bytes())
    for names, code in ((["yeo114"], 0), (["Yeo7"], 2), (["Schaefer300"], 2)):
        with pytest.raises(SystemExit) as stop:
            main(["fetch-atlases", *names])
        assert stop.value.code == code
    shutil.rmtree(site.home)
    monkeypatch.setenv("BIDS_ECGCN_OFFLINE", "1")
    assert load_atlas("Yeo114").on_surface("fsLR", "L", 32492).rows.max() == 56
