"""`kbp protocols`."""

import json

import kbp_plugin


def test_the_list_has_every_course(kbp):
    content = json.loads(kbp("protocols", "--json").out)
    assert content == kbp_plugin.protocols()
    courses = {(p["site"], *p["prescription"].values()) for p in content["protocols"]}
    assert {("prostate", 36.25, 5), ("prostate", 66, 33), ("lung", 34, 1), ("lung", 60, 8)} <= courses
    assert "60 Gy / 20 (PTV nodes 44 Gy)" in kbp("protocols").out


def test_a_protocol_is_shown_with_its_sources(kbp):
    content = json.loads(kbp("protocols", "lung-60-8", "--json").out)
    heart = next(goal for goal in content["goals"] if goal["role"] == "heart")
    assert (heart["limit"], heart["minor_limit"], heart["source_kind"]) == (40, 46, "secondary")
    assert heart["source"] in [source["name"] for source in content["sources"]]
    text = " ".join(kbp("protocols", "lung-60-8").out.split())
    assert "Heart D0.1cc ≤ 40 Gy ≤ 46 Gy 3 UK 2022 consensus (secondary)" in text and "Diez et al." in text


def test_an_unknown_protocol_is_refused_with_the_choices(kbp):
    result = kbp("protocols", "lung-45-3")
    assert result.code == 2 and "lung-54-3" in result.err
