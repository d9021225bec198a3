from tests.engine.buying import bare


def test_edited_tags_reach_the_security_group_even_with_no_node_left(aws, cloud_project):
    project = cloud_project(aws, fleets={"f": bare(1, tags={"fleet": "f"})})
    project.config["backends"]["aws"]["tags"] = {"team": "a", "drop": "1"}
    project.up()
    for team, nodes in (("b", 1), ("c", 0), ("d", 0)):
        project.config["backends"]["aws"]["tags"] = {"team": team}
        project.config["fleets"]["f"]["nodes"] = nodes
        project.up()
        [group] = aws.everything()[nodes:]
        assert [group.tags.get(key) for key in ("team", "drop", "fleet")] == [team, None, None]
    assert project.preview().steps == {}
